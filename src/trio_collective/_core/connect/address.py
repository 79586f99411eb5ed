"""Addresses as people type them, checked before they reach a socket."""

import contextlib
import ipaddress
import re
from collections.abc import Iterator

import attrs

MAX_PORT = 65535
_MAX_NAME = 253
_MAX_LABEL = 63
_MAX_ZONE = 15  # IFNAMSIZ, less its NUL

# No DNS name has an underscore, but containers' names do, and resolvers accept them.
_LABEL_CHARACTERS = re.compile(r"[A-Za-z0-9_-]+")
_BRACKETED = re.compile(r"\[([^\[\]]*)\](?::(.*))?", re.DOTALL)


@attrs.frozen
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: object, what: str) -> "Address":
        """Read the `host:port` at which others are to dial a process. Errors name `what`."""
        address = parse_address(text, what)
        if is_wildcard(address.host):
            raise ValueError(
                f"{what} is {text!r}, which others cannot dial; to listen on every interface, "
                "pass it as bind="
            )
        return address

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@attrs.frozen
class Bind:
    """Where to listen: at the first of the ports that is free. Port 0 stands for any."""

    host: str
    ports: range

    @classmethod
    def at(cls, host: str, port: int) -> "Bind":
        return cls(host, range(port, port + 1))

    def or_port(self, port: int) -> "Bind":
        """The same, with `port` if none was given."""
        return self if self.ports.start else Bind.at(self.host, port)

    def __str__(self) -> str:
        last = f"-{self.ports[-1]}" if len(self.ports) > 1 else ""
        return f"{Address(self.host, self.ports.start)}{last}"


def parse_bind(text: object, what: str) -> Bind:
    """As `parse_address`, where the port may be left out, or be a range such as 5000-5010."""
    with _reading(text, what) as rest:
        host, ports = _split(rest, port_is_optional=True)
        if ports is None or "-" not in ports[1:]:
            return Bind.at(_clean_host(host), _read_port(ports, 0))
        first, last = (_read_port(port.strip(), None) for port in ports.split("-", 1))
        if first > last:
            raise ValueError("a range of ports goes from the lowest to the highest")
        return Bind(_clean_host(host), range(first, last + 1))


def parse_address(text: object, what: str, *, default_port: int | None = None) -> Address:
    """Read `host:port`, `[v6]:port` or either after `tcp://`; errors name `what`.

    With a `default_port` the port may be left out or be 0, and an IPv6 address needs no brackets.
    """
    with _reading(text, what) as rest:
        host, port = _split(rest, port_is_optional=default_port is not None)
        return Address(_clean_host(host), _read_port(port, default_port))


@contextlib.contextmanager
def _reading(text: object, what: str) -> Iterator[str]:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string such as 'host:29400', not {type(text).__name__}")
    try:
        if re.search(r"[,;]|:\d+\s+\S+:", text.strip()):
            separator = "comma" if "," in text else "semicolon" if ";" in text else "space"
            raise ValueError(
                f"it must be one address, but has a {separator}; where several are wanted, pass "
                "a list with one string for each"
            )
        yield _without_scheme(text.strip())
    except ValueError as problem:
        raise ValueError(f"{what} is {text!r}: {problem}") from None


def is_literal(host: str) -> bool:
    """Whether `host` is an IP address, and so needs no look-up."""
    return _literal(host) is not None


def is_own_machine(host: str) -> bool:
    """Whether `host` means this machine, wherever it is read.

    Of 127/8 only 127.0/16 counts, since the fake network has its separate hosts in the rest.
    """
    literal = _literal(host)
    if literal is None:
        return host.lower().removesuffix(".") == "localhost"
    return literal.is_loopback and literal.packed[1] == 0


def is_wildcard(host: str) -> bool:
    """Whether `host` stands for every interface, and so cannot be dialled."""
    literal = _literal(host)
    return literal is not None and literal.is_unspecified


def _literal(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        literal = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(literal, ipaddress.IPv6Address) and literal.ipv4_mapped is not None:
        return literal.ipv4_mapped
    return literal


def _without_scheme(text: str) -> str:
    scheme, separator, rest = text.partition("://")
    if separator:
        if scheme.lower() != "tcp":
            raise ValueError("the only scheme is tcp://")
        text = rest.removesuffix("/")
    if "/" in text:
        raise ValueError("an address has no path; write host:port")
    return text


def _split(text: str, *, port_is_optional: bool) -> tuple[str, str | None]:
    if "[" in text or "]" in text:
        bracketed = _BRACKETED.fullmatch(text)
        if bracketed is None or ":" not in bracketed[1] or not is_literal(bracketed[1]):
            raise ValueError("brackets go around an IPv6 address, as in [::1]:29400")
        return bracketed[1], bracketed[2]
    if text.count(":") > 1:
        if port_is_optional and is_literal(text):
            return text, None
        raise ValueError("an IPv6 address needs brackets before its port, as in [::1]:29400")
    host, colon, port = text.partition(":")
    return host, port if colon else None


def _clean_host(host: str) -> str:
    if not host:
        raise ValueError("it has no host; write host:port")
    if is_literal(host):
        # The zone is an interface's name, in which case matters.
        number, percent, zone = host.partition("%")
        if percent and (
            len(zone) > _MAX_ZONE or not all(map(_LABEL_CHARACTERS.fullmatch, zone.split(".")))
        ):
            raise ValueError(f"{zone!r} is not the name of an interface")
        return number.lower() + percent + zone
    _check_name(host.removesuffix("."))
    return host.lower()


def _check_name(name: str) -> None:
    if not name.isascii():
        raise ValueError("a host name must be ASCII; write an international one in its xn-- form")
    if len(name) > _MAX_NAME:
        raise ValueError(f"a host name has at most {_MAX_NAME} characters")
    labels = name.split(".")
    for label in labels:
        if not 0 < len(label) <= _MAX_LABEL:
            raise ValueError(f"each part of a host name has 1 to {_MAX_LABEL} characters")
        if stray := _LABEL_CHARACTERS.sub("", label):
            raise ValueError(f"a host name cannot contain {stray[0]!r}")
    # The resolver would read a lone port, or "10.0.1", as some IPv4 address that nobody meant.
    if all(label.isdigit() for label in labels):
        raise ValueError(f"{name!r} is neither a host name nor an IPv4 address; write host:port")


def _read_port(port: str | None, default: int | None) -> int:
    if port is None and default is not None:
        return default
    if not port:
        raise ValueError("it has no port; write host:port")
    lowest = 1 if default is None else 0
    if not (re.fullmatch(r"[0-9]{1,5}", port) and lowest <= int(port) <= MAX_PORT):
        raise ValueError(f"the port must be a number from {lowest} to {MAX_PORT}")
    return int(port)
