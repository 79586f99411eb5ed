"""What the team and the tests' kit use until they have moved to `Endpoint`."""

from typing import Any

import attrs

from ..settings import Settings
from .secret import SECRET_VARIABLE
from .variables import _LAUNCHERS_SECRET, read_settings, read_variable


def complete_settings(settings: Settings | None, **_: Any) -> Settings:
    settings = read_settings(settings)
    return attrs.evolve(settings, secret=settings.secret or read_variable(SECRET_VARIABLE))


def secret_variables(secret: str) -> dict[str, str]:
    return {SECRET_VARIABLE: secret, _LAUNCHERS_SECRET: secret}
