"""Mutual TLS: from three files to contexts, and from a stream to an encrypted one."""

import contextlib
import os
import ssl
from collections.abc import Iterator
from typing import Final, NoReturn

import attrs
import trio

from ..settings import TLS

#: How a TLS handshake begins, and how an alert does. No greeting of either wire begins so.
HANDSHAKE: Final = b"\x16\x03"
ALERT: Final = b"\x15\x03"
#: Fatal alerts, for refusals: trio does not send the alert with which OpenSSL ends a handshake.
NO_TLS_HERE: Final = ALERT + b"\x03\x00\x02\x02\x46"  # protocol_version
REFUSED: Final = ALERT + b"\x03\x00\x02\x02\x2a"  # bad_certificate


@attrs.frozen
class Contexts:
    """One rank's TLS, ready for use on any number of connections."""

    files: TLS
    dialling: ssl.SSLContext
    accepting: ssl.SSLContext

    def wrap(self, stream: trio.abc.Stream, *, accepted: bool) -> trio.SSLStream[trio.abc.Stream]:
        context = self.accepting if accepted else self.dialling
        return trio.SSLStream(stream, context, server_side=accepted)


def load_tls(files: TLS | None) -> Contexts | None:
    """Read the files, and try them out.

    Raises:
        OSError: if a file cannot be read.
        ValueError: if a file holds the wrong thing, or other ranks would refuse the certificate.
    """
    if files is None:
        return None
    contexts = Contexts(
        files, _context(ssl.PROTOCOL_TLS_CLIENT, files), _context(ssl.PROTOCOL_TLS_SERVER, files)
    )
    # Session tickets would be sent while reading, and nothing here resumes a session.
    contexts.accepting.num_tickets = 0
    with _blaming(f"the TLS certificate {files.certificate} is refused under {files.authority}"):
        _rehearse(contexts)
    return contexts


def explain(error: ssl.SSLError) -> str:
    """OpenSSL's reason, without its source line."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message
    return (getattr(error, "reason", None) or "not PEM").lower().replace("_", " ")


def _context(protocol: int, files: TLS) -> ssl.SSLContext:
    certificate, key, authority = (_readable(*item) for item in attrs.asdict(files).items())

    def ask_for_password() -> NoReturn:
        # OpenSSL would otherwise ask at the terminal.
        raise ValueError(f"the TLS key {key} has a password; remove it with `openssl pkey`")

    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    # A dedicated authority may be an intermediate one, whose root signs much else.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    with _blaming(f"the TLS authority {authority} holds no certificate"):
        context.load_verify_locations(authority)
    # By itself first, since load_cert_chain does not say which of its two files is wrong.
    with _blaming(f"the TLS certificate {certificate} holds no certificate"):
        ssl.SSLContext(protocol).load_verify_locations(certificate)
    with _blaming(f"the TLS key {key} cannot be used with the certificate {certificate}"):
        context.load_cert_chain(certificate, key, ask_for_password)
    return context


def _readable(what: str, path: str | os.PathLike[str]) -> str:
    path = os.path.expanduser(path)
    try:
        open(path, "rb").close()
    except OSError as error:
        raise OSError(error.errno, f"cannot read the TLS {what}: {error.strerror}", path) from None
    return path


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        raise ValueError(f"{what}: {explain(error)}") from None


def _rehearse(contexts: Contexts) -> None:
    """Shake hands with ourselves, so that a bad certificate is found on the rank that has it."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    dialler = contexts.dialling.wrap_bio(down, up)
    acceptor = contexts.accepting.wrap_bio(up, down, server_side=True)
    for side in (dialler, acceptor) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
