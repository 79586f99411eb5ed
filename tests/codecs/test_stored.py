"""Bytes that a release encoded still decode."""

import json
from pathlib import Path

import numpy as np
import pytest

from trio_collective import Pickle

from . import stored

SAMPLES = [
    pytest.param(name, bytes.fromhex(data), id=f"{path.stem}-{name}")
    for path in sorted(Path(__file__).with_name("samples").iterdir())
    for name, data in json.loads(path.read_text()).items()
    # Nothing else can read the long doubles of x86.
    if name != "x86 longdouble" or np.finfo(np.longdouble).nmant == 63
]


@pytest.mark.parametrize(("name", "data"), SAMPLES)
def test_the_bytes_of_a_release_decode_as_they_did(name, data):
    if name == "torch":
        pytest.importorskip("torch")
    expected = repr(stored.VALUES[name]())
    assert repr(stored.codec().decode(data)) == repr(Pickle(trust=True).decode(data)) == expected
