"""The environment variables of this library's own, and the one way to read any variable."""

import difflib
import logging
import os
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Final

import attrs

from ..._text import printable
from ..settings import TLS, Settings, Wire

RANK_VARIABLE: Final = "TRIO_COLLECTIVE_RANK"
SIZE_VARIABLE: Final = "TRIO_COLLECTIVE_SIZE"
RENDEZVOUS_VARIABLE: Final = "TRIO_COLLECTIVE_RENDEZVOUS"
SECRET_VARIABLE: Final = "TRIO_COLLECTIVE_SECRET"
SHARED_MEMORY_VARIABLE: Final = "TRIO_COLLECTIVE_SHARED_MEMORY"
TRACE_VARIABLE: Final = "TRIO_COLLECTIVE_TRACE"
SEED_VARIABLE: Final = "TRIO_COLLECTIVE_SEED"
#: The file in which the ranks of `trio-collective run` say why they failed.
NOTES_VARIABLE: Final = "_TRIO_COLLECTIVE_NOTES"
#: Repeats the secret if a launcher made it up, and the user asked for none.
_UNASKED_VARIABLE: Final = "_TRIO_COLLECTIVE_UNASKED_SECRET"
_TLS_VARIABLES: Final = [f"TRIO_COLLECTIVE_TLS_{field.name.upper()}" for field in attrs.fields(TLS)]
_KNOWN: Final = [RANK_VARIABLE, SIZE_VARIABLE, RENDEZVOUS_VARIABLE, SECRET_VARIABLE]
_KNOWN.extend([SHARED_MEMORY_VARIABLE, TRACE_VARIABLE, SEED_VARIABLE, *_TLS_VARIABLES])

#: The only way to the environment, so that ranks in one process can each have their own.
environment: ContextVar[Mapping[str, str]] = ContextVar("environment", default=os.environ)


def read_variable(name: str) -> str | None:
    """A variable's value without the spaces around it. An empty one counts as unset."""
    return environment.get().get(name, "").strip() or None


def read_number(name: str) -> int | None:
    """A variable's value as a whole number. Raises `ValueError` if it is set to anything else."""
    text = read_variable(name)
    # Stricter than int(), which takes "1_0" and the digits of any script.
    if text is not None and not re.fullmatch(r"[+-]?[0-9]{1,20}", text):
        raise ValueError(f"{name} is {text!r}, but must be a whole number")
    return None if text is None else int(text)


def need_number(name: str, *, because_of: str) -> int:
    """As `read_number`, for one of two variables that go together."""
    number = read_number(name)
    if number is None:
        raise ValueError(f"{because_of} is set but {name} is not: set both, or neither")
    return number


def find_misspellings() -> list[str]:
    """A warning for each variable that looks like one of ours, and is none."""
    prefix, warnings = "TRIO_COLLECTIVE_", []
    endings = [known.removeprefix(prefix) for known in _KNOWN]
    for name in environment.get():
        if name.upper().startswith(prefix) and name not in _KNOWN:
            # Only near misses: Kubernetes makes such names of a service called trio-collective.
            for near in difflib.get_close_matches(name.upper().removeprefix(prefix), endings, 1):
                warnings.append(f"{printable(name)} is ignored: did you mean {prefix}{near}?")
    return warnings


def _is_turned_off(name: str) -> bool:
    text, off = read_variable(name) or "1", ("0", "false", "no", "off")
    if text.lower() not in (*off, "1", "true", "yes", "on"):
        raise ValueError(f"{name} is {text!r}, but must be 0 or 1")
    return text.lower() in off


def secret_variables(secret: str) -> dict[str, str]:
    """The variables by which a launcher gives its ranks a secret that it made up."""
    return {SECRET_VARIABLE: secret, _UNASKED_VARIABLE: "" if _user_set_a_secret() else secret}


def _user_set_a_secret() -> bool:
    return read_variable(SECRET_VARIABLE) not in (None, read_variable(_UNASKED_VARIABLE))


def complete_settings(settings: Settings | None, *, secret: bool, tls: bool) -> Settings:
    """A caller's settings, with what they leave out taken from the variables that are asked for.

    Raises:
        TypeError, ValueError: naming the argument or the variable that is wrong.
    """
    for warning in find_misspellings():
        logging.getLogger("trio_collective").warning("%s", warning)
    if settings is None:
        settings = Settings()
    elif not isinstance(settings, Settings):
        raise TypeError(f"settings must be a Settings, not {type(settings).__name__}")
    # The Rust wire can prove no secret. It does without a launcher's, and refuses the user's.
    if (
        secret
        and settings.secret is None
        and (settings.wire is Wire.NATIVE or _user_set_a_secret())
    ):
        settings = _evolve(settings, SECRET_VARIABLE, secret=read_variable(SECRET_VARIABLE))
    if tls and settings.tls is None:
        settings = _evolve(settings, _TLS_VARIABLES[0], tls=_read_tls())
    if _is_turned_off(SHARED_MEMORY_VARIABLE):
        settings = attrs.evolve(settings, shared_memory=False)
    return settings


def _evolve(settings: Settings, variable: str, **change: object) -> Settings:
    try:
        return attrs.evolve(settings, **change)  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(f"{variable} is set, but {error}") from None


def _read_tls() -> TLS | None:
    paths = {name: path for name in _TLS_VARIABLES if (path := read_variable(name))}
    unset = [name for name in _TLS_VARIABLES if name not in paths]
    if paths and unset:
        raise ValueError(f"{next(iter(paths))} is set but {unset[0]} is not: TLS needs all three")
    return TLS(*paths.values()) if paths else None
