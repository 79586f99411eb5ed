"""Finding the Python examples of a manual, and running them as its reader would."""

import importlib.util
import re
import sys

import pytest

from ..cli.support import CLI, complete


def find_examples(name, page):
    """The page's examples, as parameters of a test. Only the README's run without --long."""
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    marks = () if name == "README.md" else pytest.mark.long
    return [pytest.param(code, id=f"{name}-{n}", marks=marks) for n, code in enumerate(blocks)]


def run_example(code, folder):
    """Run tests under pytest, a rank's program under `run`, and anything else by itself."""
    imported = set(re.findall(r"^\s*(?:import|from) (\w+)", code, re.MULTILINE))
    if "torch" in imported and importlib.util.find_spec("torch") is None:
        pytest.skip("torch is not installed")

    file = folder / "test_example.py"
    file.write_text(code)
    command = (sys.executable, "-W", "error", file)
    if "def test_" in code:
        command = (sys.executable, "-m", "pytest", "-W", "error", "-o", "trio_mode=true", file)
    elif "join_mesh(" in code:
        command = (*CLI, "run", "-n", "4", *command)
    done = complete(command, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
