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
from ..settings import TLS, Settings
from .secret import SECRET_VARIABLE, Source

RANK_VARIABLE: Final = "TRIO_COLLECTIVE_RANK"
SIZE_VARIABLE: Final = "TRIO_COLLECTIVE_SIZE"
RENDEZVOUS_VARIABLE: Final = "TRIO_COLLECTIVE_RENDEZVOUS"
INTERFACE_VARIABLE: Final = "TRIO_COLLECTIVE_INTERFACE"
SHARED_MEMORY_VARIABLE: Final = "TRIO_COLLECTIVE_SHARED_MEMORY"
TRACE_VARIABLE: Final = "TRIO_COLLECTIVE_TRACE"
SEED_VARIABLE: Final = "TRIO_COLLECTIVE_SEED"
TLS_VARIABLES: Final = [f"TRIO_COLLECTIVE_TLS_{field.name.upper()}" for field in attrs.fields(TLS)]
#: The file in which the ranks of `trio-collective run` say why they failed.
NOTES_VARIABLE: Final = "_TRIO_COLLECTIVE_NOTES"
#: A copy of a secret that a launcher made up, by which it is told from one that the user set.
_LAUNCHERS_SECRET: Final = "_TRIO_COLLECTIVE_LAUNCHERS_SECRET"
_KNOWN: Final = [
    RANK_VARIABLE,
    SIZE_VARIABLE,
    RENDEZVOUS_VARIABLE,
    INTERFACE_VARIABLE,
    SECRET_VARIABLE,
    SHARED_MEMORY_VARIABLE,
    TRACE_VARIABLE,
    SEED_VARIABLE,
    *TLS_VARIABLES,
]
_OFF: Final = ("0", "false", "no", "n", "off", "none", "disabled")
_ON: Final = ("1", "true", "yes", "y", "on", "enabled")

#: The only way to the environment, so that ranks in one process can each have their own.
environment: ContextVar[Mapping[str, str]] = ContextVar("environment", default=os.environ)


def launch_variables(
    rank: int, size: int, rendezvous: str, secret: str, inherited: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The environment that a launcher gives to one rank, on top of what that inherits.

    `secret` is one that the launcher made up. It gives way to one that the user has set.
    """
    variables = dict(inherited or {})
    variables[RANK_VARIABLE], variables[SIZE_VARIABLE] = str(rank), str(size)
    variables[RENDEZVOUS_VARIABLE] = rendezvous
    if secret_source(variables) is not Source.VARIABLE:
        variables[SECRET_VARIABLE] = variables[_LAUNCHERS_SECRET] = secret
    return variables


def secret_source(variables: Mapping[str, str]) -> Source:
    """Who has set the secret's variable, if anyone has."""
    if not (secret := variables.get(SECRET_VARIABLE, "").strip()):
        return Source.NONE
    return Source.LAUNCHER if secret == variables.get(_LAUNCHERS_SECRET) else Source.VARIABLE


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


def trace_directory() -> str | None:
    """Where this rank is asked to record its calls, if it is."""
    text = read_variable(TRACE_VARIABLE)
    return None if text is None or text.lower() in _OFF else os.path.expanduser(text)


def tls_files() -> TLS | None:
    """The files that the TLS variables name. Raises `ValueError` if only some are set."""
    paths = {name: path for name in TLS_VARIABLES if (path := read_variable(name))}
    unset = [name for name in TLS_VARIABLES if name not in paths]
    if paths and unset:
        raise ValueError(f"{next(iter(paths))} is set but {unset[0]} is not: TLS needs all three")
    return TLS(*paths.values()) if paths else None


def read_settings(settings: Settings | None, *, tls: bool = True) -> Settings:
    """A caller's settings, completed by the variables for shared memory and, if asked, for TLS.

    Raises:
        TypeError, ValueError: naming the argument or the variable that is wrong.
    """
    _warn_of_misspellings()
    if settings is None:
        settings = Settings()
    elif not isinstance(settings, Settings):
        raise TypeError(f"settings must be a Settings, not {type(settings).__name__}")
    if tls and settings.tls is None and (files := tls_files()):
        try:
            settings = attrs.evolve(settings, tls=files)
        except ValueError as error:
            raise ValueError(f"{TLS_VARIABLES[0]} is set, but {error}") from None
    switch = read_variable(SHARED_MEMORY_VARIABLE) or "1"
    if switch.lower() not in _ON + _OFF:
        raise ValueError(f"{SHARED_MEMORY_VARIABLE} is {switch!r}, but must be 0 or 1")
    return attrs.evolve(settings, shared_memory=False) if switch.lower() in _OFF else settings


def _warn_of_misspellings() -> None:
    if read_variable(NOTES_VARIABLE) and read_variable(RANK_VARIABLE) != "0":
        return  # The ranks of `trio-collective run` share their environment and their stderr.
    prefix = "TRIO_COLLECTIVE_"
    endings = [known.removeprefix(prefix) for known in _KNOWN]
    for name in environment.get():
        if name.upper().startswith(prefix) and name not in _KNOWN:
            # Only near misses: Kubernetes makes such names for a service called trio-collective.
            for near in difflib.get_close_matches(name.upper().removeprefix(prefix), endings, 1):
                logging.getLogger("trio_collective").warning(
                    "%s is ignored: did you mean %s%s?", printable(name), prefix, near
                )
