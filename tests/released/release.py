"""The last release: its package and its manual. docs/contributing.md says how it is archived."""

import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).with_name("0.1.0.tar.xz")
WIRE_VERSION = 1

with tarfile.open(ARCHIVE) as _archive:
    FILES = {file.name: _archive.extractfile(file).read() for file in _archive if file.isfile()}
