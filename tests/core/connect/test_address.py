import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_collective._core.connect.address import (
    Address,
    is_literal,
    is_own_machine,
    is_wildcard,
    parse_address,
)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("node0:29400", "node0:29400"),
        ("  node0:29400\n", "node0:29400"),
        ("tcp://node0:29400", "node0:29400"),
        (" TCP://Node0.Example:29400/ ", "node0.example:29400"),
        ("my_container.:1", "my_container.:1"),
        ("127.0.0.1:65535", "127.0.0.1:65535"),
        ("[::1]:29400", "[::1]:29400"),
        ("tcp://[FE80::A%Eth0.5]:80", "[fe80::a%Eth0.5]:80"),
    ],
)
def test_an_address_as_typed_equals_its_clean_form(typed, clean):
    assert str(parse_address(typed, "rendezvous")) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("node0", "no port"),
        ("node0:", "no port"),
        ("[::1]", "no port"),
        ("::1:29400", "needs brackets"),
        ("::1", "needs brackets"),
        ("a:1,b:2", "one address, but has a comma"),
        ("tcp://a:1, tcp://b:2", "has a comma"),
        ("[::1]:1,[::2]:2", "has a comma"),
        ("a,b:1", "has a comma"),
        ("a:1;b:2", "has a semicolon"),
        ("a:1 b:2", "has a space"),
        ("", "no host"),
        (":29400", "no host"),
        ("29400", "neither a host name nor an IPv4 address"),
        ("10.0.0.256:1", "neither a host name nor an IPv4 address"),
        ("node0:0", "from 1 to 65535"),
        ("node0:65536", "from 1 to 65535"),
        ("node0:-1", "from 1 to 65535"),
        ("node0:http", "from 1 to 65535"),
        ("node0:\N{ARABIC-INDIC DIGIT ONE}", "from 1 to 65535"),
        ("http://node0:80", "only scheme"),
        ("node0:80/path", "no path"),
        ("/tmp/socket", "no path"),
        ("[node0]:80", "brackets go around"),
        ("[::1:80", "brackets go around"),
        ("[::1]80", "brackets go around"),
        ("[fe80::1%a b]:80", "not the name of an interface"),
        ("node 0:80", "cannot contain ' '"),
        ("node\0:80", r"cannot contain '\x00'"),
        ("user@node0:80", "cannot contain '@'"),
        ("a..b:80", "1 to 63 characters"),
        ("a" * 64 + ":80", "1 to 63 characters"),
        ("a." * 127 + "a:80", "at most 253"),
        ("n\N{LATIN SMALL LETTER O WITH STROKE}de:80", "ASCII"),
    ],
)
def test_a_bad_address_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError) as refusal:
        parse_address(text, "SOME_VARIABLE")
    assert str(refusal.value).startswith(f"SOME_VARIABLE is {text!r}: ")
    assert cause in str(refusal.value)


@pytest.mark.parametrize("value", [None, 29400, b"node0:1", ("node0", 1)])
def test_an_address_must_be_a_string(value):
    with pytest.raises(TypeError, match="bind must be a string"):
        parse_address(value, "bind")


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("node0", "node0", 7),
        ("node0:0", "node0", 0),
        ("node0:8", "node0", 8),
        ("::", "::", 7),
        ("::1", "::1", 7),
        ("[::1]", "::1", 7),
        ("[::1]:8", "::1", 8),
    ],
)
def test_a_default_makes_the_port_optional(text, host, port):
    assert parse_address(text, "bind", default_port=7) == Address(host, port)


@pytest.mark.parametrize(("text", "cause"), [("::1:29400", "needs brackets"), ("a:", "no port")])
def test_a_default_port_does_not_excuse_a_mistyped_one(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_address(text, "bind", default_port=0)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"a1.:[]%/ -\0\xe9", "::", "fe80::1", "a" * 62])).map("".join))
def test_what_is_accepted_reads_back_and_cannot_choke_the_resolver(text):
    try:
        address = parse_address(text, "bind", default_port=0)
    except ValueError as refusal:
        assert str(refusal).startswith("bind is ")
        return
    assert parse_address(str(address), "bind", default_port=1) == address
    try:
        socket.getaddrinfo(address.host, address.port, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        assert not is_literal(address.host) or "%" in address.host


@pytest.mark.parametrize(
    ("host", "literal", "loopback", "wildcard"),
    [
        ("127.0.1.1", True, True, False),
        ("127.1.0.1", True, False, False),
        ("::1", True, True, False),
        ("::ffff:127.0.0.1", True, True, False),
        ("LocalHost.", False, True, False),
        ("localhost.example", False, False, False),
        ("0.0.0.0", True, False, True),
        ("::", True, False, True),
        ("192.0.2.1", True, False, False),
        ("::ffff:192.0.2.1", True, False, False),
    ],
)
def test_kinds_of_host(host, literal, loopback, wildcard):
    assert (is_literal(host), is_own_machine(host), is_wildcard(host)) == (
        literal,
        loopback,
        wildcard,
    )
