"""`Settings.tls`: who gets in, what the others are told, and what can be read on the way."""

import datetime
import itertools
import re
import ssl

import attrs
import pytest
import trio
import trio.testing

from trio_collective import (
    TLS,
    CollectiveError,
    ConnectTimeout,
    HandshakeError,
    PeerClosed,
    Pickle,
    Settings,
    Wire,
    causes,
    wrap_streams,
)
from trio_collective.testing import FakeNetwork
from trio_collective.testing._socket import FakeSocket

from .support import (
    PORT,
    assert_formed,
    both_openers,
    by_rendezvous,
    call,
    ip,
    member,
    members,
    read_to_end,
    run_hosts,
    seeds,
)

trustme = pytest.importorskip("trustme")

NOW = datetime.datetime.now(datetime.UTC)
DAY = datetime.timedelta(days=1)


@pytest.fixture(scope="module")
def ours():
    return trustme.CA()


@pytest.fixture
def issue(ours, tmp_path):
    """Makes a rank's three files."""
    numbers = itertools.count()

    def make(signer=ours, trusted=(ours,), **options):
        number = next(numbers)
        files = TLS(*(tmp_path / f"{what}{number}.pem" for what in ("rank", "key", "authority")))
        leaf = signer.issue_cert("no-such-host.example", **options)
        files.certificate.write_bytes(b"".join(pem.bytes() for pem in leaf.cert_chain_pems))
        files.key.write_bytes(leaf.private_key_pem.bytes())
        files.authority.write_bytes(b"".join(each.cert_pem.bytes() for each in trusted))
        return files

    return make


def variables_for(files):
    return {f"TRIO_COLLECTIVE_TLS_{k.upper()}": str(v) for k, v in attrs.asdict(files).items()}


@both_openers
@pytest.mark.parametrize("secret", [None, "hush"])
@seeds(1)
async def test_every_connection_is_encrypted_from_its_first_byte(
    opener, secret, issue, monkeypatch, caplog
):
    sent, send = {}, FakeSocket.send_nowait

    def tap(sock, data):
        count = send(sock, data)
        sent[sock] = sent.get(sock, b"") + bytes(data[:count])
        return count

    monkeypatch.setattr(FakeSocket, "send_nowait", tap)
    options = {"secret": secret, "codec": Pickle(trust=True)}
    mains = [member(opener, r, 3, settings=Settings(tls=issue(), **options)) for r in range(3)]
    assert_formed(await run_hosts(*mains))
    assert len(sent) == 6
    for data in sent.values():
        assert data.startswith(b"\x16\x03")
        assert b"TRCO" not in data and b"rank" not in data
    assert caplog.records == []


@both_openers
@seeds(1)
async def test_the_files_may_be_named_by_variables_and_the_setting_comes_first(opener, issue):
    wrong = variables_for(TLS("no", "such", "files"))
    results = await run_hosts(
        member(opener, 0, 2, variables=variables_for(issue())),
        member(opener, 1, 2, variables=wrong, settings=Settings(tls=issue())),
    )
    assert_formed(results)


@seeds(1)
async def test_the_authority_may_be_an_intermediate_and_the_key_in_the_certificates_file(
    ours, issue, monkeypatch, tmp_path
):
    dedicated = ours.create_child_ca()
    files = issue(dedicated, [dedicated])
    (tmp_path / "both.pem").write_bytes(files.key.read_bytes() + files.certificate.read_bytes())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    settings = Settings(tls=TLS("~/both.pem", "~/both.pem", files.authority))
    assert_formed(await run_hosts(*members(by_rendezvous, 2, settings=settings)))


def outsiders(issue, ours):
    """By kind: its settings, what it is told, and what rank 0 says of it."""
    theirs = trustme.CA()
    return {
        "plain": (None, "uses TLS, and this rank does not", "failed the TLS handshake"),
        "another authority": (
            Settings(tls=issue(theirs, [theirs])),
            "has a TLS certificate that is refused under",
            "refused this rank's TLS certificate",
        ),
        "trusts ours": (
            Settings(tls=issue(theirs, [theirs, ours])),
            "refused this rank's TLS certificate",
            "has a TLS certificate that is refused under",
        ),
    }


@both_openers
@pytest.mark.parametrize("kind", ["plain", "another authority", "trusts ours"])
@seeds(1)
async def test_an_outsider_is_told_why_and_does_not_keep_the_mesh_from_forming(
    opener, kind, issue, ours
):
    settings, told, noted = outsiders(issue, ours)[kind]
    guarded = Settings(tls=issue())
    # A size that would end the mesh, if it were believed.
    outsider = member(opener, 1, 9, settings=settings)
    ranks = [member(opener, r, 2, after=3 * r, timeout=5, settings=guarded) for r in range(2)]
    *results, refused = await run_hosts(*ranks, outsider)
    assert_formed(results)
    assert f"at {ip(0)}:{PORT} {told}" in str(refused.cause(HandshakeError))
    assert refused.at < 1

    lonely, _ = await run_hosts(ranks[0], outsider)
    assert f"from {ip(1)} was turned away: it {noted}" in str(lonely.cause(ConnectTimeout))


@both_openers
@seeds(1)
async def test_a_rank_with_tls_joins_no_mesh_without(opener, issue):
    host, guest = await run_hosts(
        member(opener, 0, 2, timeout=5), member(opener, 1, 2, settings=Settings(tls=issue()))
    )
    assert "does not use TLS" in str(guest.cause(HandshakeError))
    assert "was turned away: it uses TLS" in str(host.cause(ConnectTimeout))


@pytest.mark.parametrize("expired", [False, True], ids=["no certificate", "expired"])
@pytest.mark.parametrize("dialled", [0, 1])
@seeds(1)
async def test_a_client_without_a_good_certificate_is_not_greeted(expired, dialled, ours, issue):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    ours.configure_trust(context)
    if expired:
        ours.issue_cert("old.example", not_after=NOW - DAY).configure_cert(context)

    async def client():
        async with trio.SSLStream(await call(dialled), context) as stream:
            await stream.send_all(b"TRCO" + bytes(36))
            return await read_to_end(stream)

    options = {"settings": Settings(tls=issue()), "bind": f"0.0.0.0:{PORT}"}
    # The last rank is late, so that rank 1 is still listening.
    ranks = [member(by_rendezvous, rank, 3, after=rank, **options) for rank in range(3)]
    *results, heard = await run_hosts(*ranks, client)
    assert_formed(results)
    assert heard == b""


@seeds(2)
async def test_a_rank_whose_time_is_up_still_hears_who_was_missing(issue):
    settings = Settings(tls=issue())
    results = await run_hosts(
        member(by_rendezvous, 0, 3, timeout=9, settings=settings),
        member(by_rendezvous, 1, 3, timeout=5, settings=settings),
    )
    assert [result.cause(ConnectTimeout).missing for result in results] == [(2,), (2,)]


@pytest.mark.parametrize("hasty", range(2))
@seeds(1)
async def test_a_timeout_at_any_point_lets_in_all_ranks_or_none(hasty, issue):
    settings = Settings(tls=issue())
    for ticks in itertools.count(1):
        mains = members(by_rendezvous, 2, timeout=2, settings=settings)
        mains[hasty] = member(by_rendezvous, hasty, 2, timeout=ticks / 64, settings=settings)
        results = await run_hosts(*mains, network=FakeNetwork(latency=1 / 64))
        if all(result.error is None for result in results):
            break
        for result in results:
            assert all(isinstance(c, ConnectTimeout | PeerClosed) for c in causes(result.error))
            assert result.error is not None
    assert ticks > 5


@seeds(1)
async def test_tls_and_a_secret_fit_in_the_default_timeout_with_4_s_of_latency(issue):
    mains = members(by_rendezvous, 3, settings=Settings(tls=issue(), secret="hush"))
    assert_formed(await run_hosts(*mains, network=FakeNetwork(latency=4)))


def with_a_password(path):
    serialization = pytest.importorskip("cryptography.hazmat.primitives.serialization")
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    locked = serialization.BestAvailableEncryption(b"word")
    layout = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    return key.private_bytes(*layout, locked)


@both_openers
@pytest.mark.parametrize("what", ["certificate", "key", "authority"])
async def test_a_file_that_is_missing_or_holds_something_else_is_named(opener, what, issue):
    files = issue()
    path, main = getattr(files, what), member(opener, 0, 2, settings=Settings(tls=files))
    path.write_text("hello\n")
    with pytest.raises(ValueError, match=re.escape(f"the TLS {what} {path} ")):
        await run_hosts(main)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"cannot read the TLS {what}.*{path.name}"):
        await run_hosts(main)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("expired", "rank0.pem is refused under .*: certificate has expired"),
        ("early", "rank0.pem is refused under .*: certificate is not yet valid"),
        ("foreign", "rank0.pem is refused under .*authority0.pem: unable to get local issuer"),
        ("another's key", "key0.pem cannot be used with .*rank0.pem: key values mismatch"),
        ("password", "key0.pem has a password"),
    ],
)
async def test_a_certificate_that_would_be_refused_is_named_by_its_own_rank(
    fault, complaint, issue
):
    options = {
        "expired": {"not_after": NOW - DAY},
        "early": {"not_before": NOW + DAY},
        "foreign": {"signer": trustme.CA()},
    }
    files = issue(**options.get(fault, {}))
    if fault == "another's key":
        files.key.write_bytes(issue().key.read_bytes())
    if fault == "password":
        files.key.write_bytes(with_a_password(files.key))
    with pytest.raises(ValueError, match=complaint):
        await run_hosts(member(by_rendezvous, 1, 2, settings=Settings(tls=files)))


async def test_tls_is_refused_wherever_it_would_be_left_out():
    files = TLS("a", "b", "c")
    variables, rust = variables_for(files), Settings(wire=Wire.TS_COLLECTIVE)
    with pytest.raises(ValueError, match="TS_COLLECTIVE cannot use TLS"):
        attrs.evolve(rust, tls=files)
    with pytest.raises(ValueError, match=r"TLS_CERTIFICATE is set, but .* cannot use TLS"):
        await run_hosts(member(by_rendezvous, 0, 2, settings=rust, variables=variables))
    del variables["TRIO_COLLECTIVE_TLS_KEY"]
    with pytest.raises(ValueError, match="but TRIO_COLLECTIVE_TLS_KEY is not"):
        await run_hosts(member(by_rendezvous, 0, 2, variables=variables))
    with pytest.raises(ValueError, match=r"wrap_streams does not apply Settings\.tls"):
        async with wrap_streams(0, {}, settings=Settings(tls=files)):
            pass


@pytest.mark.parametrize(
    ("key", "error"),
    [("-----BEGIN PRIVATE KEY-----\nhush", ValueError), (b"hush", TypeError), ("", ValueError)],
)
def test_a_key_in_place_of_its_path_is_refused_and_not_shown(key, error):
    with pytest.raises(error, match="the TLS key must be") as caught:
        TLS("a", key, "c")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("verify", "options", "refused"),
    [
        (ssl.CERT_NONE, {"codec": Pickle(trust=True)}, True),
        (ssl.CERT_OPTIONAL, {"codec": Pickle(trust=True)}, True),
        (ssl.CERT_REQUIRED, {"codec": Pickle(trust=True)}, False),
        (ssl.CERT_NONE, {"codec": Pickle(trust=True), "secret": "hush"}, False),
        (ssl.CERT_NONE, {}, False),
    ],
)
@pytest.mark.parametrize("whose", ["the mesh's", "a mailbox's"])
async def test_trust_over_wrapped_tls_that_lets_anyone_in_is_refused(
    verify, options, refused, whose, ours
):
    settings = Settings(**options)
    codec = settings.codec
    if whose == "a mailbox's":
        settings = attrs.evolve(settings, codec=Pickle())

    async def main(rank, stream):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if rank else ssl.PROTOCOL_TLS_SERVER)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED if rank else verify
        ours.configure_trust(context)
        ours.issue_cert("rank.example").configure_cert(context)
        streams = {1 - rank: trio.SSLStream(stream, context, server_side=not rank)}
        async with wrap_streams(rank, streams, settings=settings) as mesh:
            mesh.mailbox("jobs", codec=codec)

    refusals = []
    try:
        async with trio.open_nursery() as nursery:
            for rank, stream in enumerate(trio.testing.memory_stream_pair()):
                nursery.start_soon(main, rank, stream)
    except* ValueError as group:
        refusals = ["trust=True" in str(error) for error in group.exceptions]
    except* CollectiveError:
        assert refused
    assert refusals == [True] * refused
