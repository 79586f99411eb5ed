"""The environment variables that code on the fake network sees."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._core import environment, launch_variables

# It is fixed, so that a replay sends the same bytes. It guards nothing but a fake network.
_SECRET = "0123456789abcdef" * 4
_TRACE_VARIABLE = "TRIO_COLLECTIVE_TRACE"


@contextmanager
def own_variables() -> Iterator[None]:
    """Hide the shell's variables, except the one that asks for a trace, and supply a secret.

    A test then does the same in every shell, and never makes a key in the user's home.
    """
    launchers = launch_variables(0, 1, "", _SECRET)
    variables = {name: value for name, value in launchers.items() if value == _SECRET}
    variables[_TRACE_VARIABLE] = environment.get().get(_TRACE_VARIABLE, "")
    token = environment.set(variables)
    try:
        yield
    finally:
        environment.reset(token)


def become_rank(rank: int, size: int, rendezvous: str) -> None:
    """Give this task, and those that it starts, the variables that a launcher gives to a rank."""
    environment.set(launch_variables(rank, size, rendezvous, _SECRET, environment.get()))
