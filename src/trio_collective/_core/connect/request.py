"""`join_mesh`'s arguments, checked and completed."""

import attrs

from .address import Address, Bind, is_wildcard, parse_address, parse_bind
from .interfaces import interface_address
from .launchers import Launch
from .stores import Store
from .variables import INTERFACE_VARIABLE, read_variable


@attrs.frozen
class JoinRequest:
    launch: Launch
    name: str = ""
    store: Store | None = None
    bind: Bind | None = None
    #: A port of 0 stands for none given.
    advertise: Address | None = None
    #: This machine's address on the interface that the user chose.
    interface: str | None = None
    #: What to tell a user whose rank listens where other machines cannot reach it.
    advice: str = f"pass bind= with an address that they can dial, or set {INTERFACE_VARIABLE}"


def parse_own(bind: str | None, advertise: str | None) -> tuple[Bind | None, Address | None]:
    """Read the two arguments that say where this rank is to be dialled."""
    bound = None if bind is None else parse_bind(bind, "bind")
    if advertise is None:
        return bound, None
    advertised = parse_address(advertise, "advertise", default_port=0)
    if is_wildcard(advertised.host):
        raise ValueError(f"advertise={advertise!r} is no address that other ranks could dial")
    if bound is not None and len(bound.ports) > 1 and advertised.port:
        raise ValueError(
            f"bind={bind!r} may take any of its ports, so advertise={advertise!r} must name none"
        )
    return bound, advertised


def chosen_interface(*variables: str) -> str | None:
    """The address of the interface that the first of these variables names, or else our own."""
    for variable in (*variables, INTERFACE_VARIABLE):
        if names := read_variable(variable):
            # gloo takes a list, and spreads its connections over them. A mesh uses the first.
            return interface_address(names.partition(",")[0].strip(), variable)
    return None
