"""The manual's recipes that are no plain Python example, as its reader would run them."""

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from ...cli.support import assert_passed, complete
from .support import reserved


def recipe(page, word):
    text = (Path(__file__).parents[3] / "docs" / page).read_text()
    [code] = (c for c in re.findall(r"^```\w+\n(.*?)^```", text, re.S | re.M) if word in c)
    return code


@pytest.mark.long
@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed")
def test_workers_of_multiprocessing_meet_through_their_process_groups_store(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(recipe("launching.md", "import multiprocessing"))
    with reserved() as address:
        done = complete([sys.executable, program, address], {"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    assert sorted(re.findall(r"rank (\d) of 2: 1", done.stdout)) == ["0", "1"]


@pytest.mark.skipif(shutil.which("openssl") is None, reason="openssl is not installed")
def test_certificates_made_with_openssl_carry_a_mesh(tmp_path):
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TRIO_COLLECTIVE_SHARED_MEMORY": "0",
    }
    done = complete(["sh", "-ec", recipe("joining.md", "openssl req")], variables, cwd=tmp_path)
    assert_passed(done, 2)
    assert done.stdout.endswith("over tls\n")
