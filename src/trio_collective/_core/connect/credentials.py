"""What a rank proves on each connection, and the order in which a secret is looked for."""

from typing import NamedTuple

from ..settings import Settings, Wire, clean_secret
from .secret import SECRET_VARIABLE, Source, read_key_file
from .tls import Contexts, load_tls
from .variables import environment, secret_source


class Credentials(NamedTuple):
    secret: bytes | None = None
    tls: Contexts | None = None
    source: Source = Source.NONE

    def __repr__(self) -> str:
        return f"<Credentials from {self.source.name}>"


def find_credentials(settings: Settings, fallback: Source) -> Credentials:
    """Load the TLS files, and take the secret from the settings or else from its variable.

    With neither a secret nor TLS, `fallback` decides. `KEY_FILE` reads the user's key. `STORE`
    leaves the secret to be filled in once rank 0 has published one. `NONE` does without, and also
    without a launcher's secret, since the other side may be no rank of that launcher's.

    Raises:
        OSError, ValueError: naming the file or the variable that is wrong.
    """
    tls, source = load_tls(settings.tls), secret_source(environment.get())
    if settings.secret is not None:
        return Credentials(clean_secret(settings.secret), tls, Source.SETTINGS)
    if settings.wire is not Wire.NATIVE:
        if source is Source.VARIABLE:
            raise ValueError(
                f"{SECRET_VARIABLE} is set, but Wire.TS_COLLECTIVE has no handshake in which to "
                "prove a secret"
            )
        return Credentials()
    if source is Source.VARIABLE or (source is Source.LAUNCHER and fallback is not Source.NONE):
        if not (secret := clean_secret(environment.get()[SECRET_VARIABLE])):
            raise ValueError(f"{SECRET_VARIABLE} holds only a byte order mark: give it a value")
        return Credentials(secret, tls, source)
    if tls is not None:
        return Credentials(tls=tls)
    if fallback is Source.KEY_FILE:
        return Credentials(read_key_file(), None, fallback)
    return Credentials(source=fallback)
