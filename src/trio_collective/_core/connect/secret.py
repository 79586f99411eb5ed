"""The secret that ranks prove to each other, and the user's key file, which is its last resort."""

import contextlib
import enum
import errno
import os
import secrets
import stat
import sys
import tempfile
import time
from pathlib import Path
from typing import Final

from ..settings import clean_secret

KEY_FILE: Final = "~/.trio-collective/secret"
SECRET_VARIABLE: Final = "TRIO_COLLECTIVE_SECRET"


class Source(enum.IntEnum):
    """Where a secret came from. The greeting carries this, so that an error can explain itself."""

    NONE = 0
    SETTINGS = 1
    VARIABLE = 2
    LAUNCHER = 3
    STORE = 4
    KEY_FILE = 5


_PLACES: Final[dict[int, str]] = {
    Source.SETTINGS: "Settings.secret",
    Source.VARIABLE: SECRET_VARIABLE,
    Source.LAUNCHER: "`trio-collective run`",
    Source.STORE: "torch's store",
    Source.KEY_FILE: KEY_FILE,
}


def explain_mismatch(ours: int, theirs: int) -> str:
    """What to say of a peer whose secret is not this rank's, given the two sources."""
    our_place, their_place = (_PLACES.get(source, "elsewhere") for source in (ours, theirs))
    remedy = f"set {SECRET_VARIABLE} to the same value on every rank"
    if ours and theirs:
        copy = "copy that file to every machine, or " if ours == theirs == Source.KEY_FILE else ""
        places = f"from {their_place} there, and from {our_place} here"
        return f"has a different secret: it comes {places}; {copy}{remedy}"
    if ours:
        problem = f"has no secret, and this rank has one from {our_place}"
    else:
        problem = f"has a secret from {their_place}, and this rank has none"
    return f"{problem}; {remedy}, and give all the same wire, since Wire.TS_COLLECTIVE has none"


def read_key_file() -> bytes:
    """Return the user's key, making it first if there is none.

    Raises:
        OSError: if it cannot be made or read, or if another user could know it.
    """
    path = Path(os.path.expanduser(KEY_FILE))
    try:
        if not path.is_absolute():
            raise FileNotFoundError("this user has no home directory")
        if not path.exists():
            _make_key_file(path)
        if not (key := clean_secret(_read_private(path))):
            raise OSError("it is empty; delete it to have a new one made")
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        raise type(error)(
            f"no secret is set, and {path} cannot serve as one ({error.strerror or error}): set "
            f"{SECRET_VARIABLE} to the same random value on every rank"
        ) from None
    return key


def _make_key_file(path: Path) -> None:
    """Write a key under another name and then put it in place, so that no rank reads half of one.

    When many ranks do this at once, the first one wins, and every rank then reads that key.
    """
    path.parent.mkdir(mode=0o700, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)  # Its mode is 0600.
    try:
        with open(descriptor, "wb") as file:
            file.write(secrets.token_hex(32).encode() + b"\n")
            file.flush()
            os.fsync(descriptor)
        with contextlib.suppress(FileExistsError):
            _put_in_place(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


if sys.platform == "win32":
    # Here a rename never replaces a file, and a link could not be removed while a rank reads it.
    _put_in_place = os.rename

    def _read_private(path: Path) -> bytes:
        """The file is as private as the user's profile, whose access list it inherits."""
        for _ in range(100):
            # The rank that is renaming the file keeps others out for a moment.
            with contextlib.suppress(PermissionError):
                return path.read_bytes()
            time.sleep(0.01)
        return path.read_bytes()

else:
    # Unlike a rename, a link never replaces a file. It is atomic on NFS too.
    _put_in_place = os.link

    def _read_private(path: Path) -> bytes:
        status = path.stat()
        # Whoever owns the home can run code as its user anyway. That may be someone else when a
        # home is mounted into a container, or when NFS maps root to another user.
        if status.st_uid not in (os.geteuid(), path.parents[1].stat().st_uid):
            raise PermissionError("it belongs to another user")
        if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise PermissionError("other users have access to it; run `chmod 600` on it")
        return path.read_bytes()
