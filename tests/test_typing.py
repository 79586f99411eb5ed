import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_mypy_infers_the_results_rejects_the_mistakes_and_accepts_the_examples():
    examples = sorted(ROOT.glob("docs/examples/*.py"))
    assert examples
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "tests/typing_sample.py", *examples],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
