"""Finds or builds `peer`: one rank of the Rust crate `ts_collective`, driven over stdio."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

VARIABLE = "TS_COLLECTIVE_PEER"
BUILD = Path(__file__).resolve().parents[5] / "shared" / "reference" / "build"
WHY_MISSING = (
    f"no Rust peer: set {VARIABLE} to its binary, or provide rustc and ../shared/reference/build"
)


def find_peer() -> Path | None:
    """Return the peer's binary, or None if there is none and it cannot be built here.

    A variable that names no program, or a build that fails, raises: neither is a reason to skip.
    """
    if given := os.environ.get(VARIABLE, "").strip():
        if not (os.path.isfile(given) and os.access(given, os.X_OK)):
            raise FileNotFoundError(f"{VARIABLE} is {given!r}, which is no program")
        return Path(given).resolve()
    if not BUILD.is_file() or shutil.which("rustc") is None:
        return None
    return _build()


@functools.cache
def _build() -> Path:
    folder = tempfile.mkdtemp(prefix="ts-collective-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    done = subprocess.run([BUILD, folder], capture_output=True, text=True, timeout=100)
    if done.returncode:
        raise RuntimeError(f"the Rust peer did not build:\n{done.stderr}")
    return Path(done.stdout.splitlines()[-1])
