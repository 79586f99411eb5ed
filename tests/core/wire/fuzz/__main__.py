"""Fuzz one parser with atheris. What breaks it is saved in found/, where the tests replay it."""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from .seeds import FOUND, SEEDS

MEMORY_CAP_MB = 512


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.core.wire.fuzz", description=__doc__)
    parser.add_argument("target", choices=SEEDS)
    parser.add_argument("seconds", type=int)
    arguments = parser.parse_args()
    if arguments.seconds < 1:
        parser.error("seconds must be at least 1")
    if importlib.util.find_spec("atheris") is None:
        parser.error("this needs atheris: pip install atheris")

    FOUND.mkdir(exist_ok=True)
    # libFuzzer exits without unwinding, so it gets a process of its own.
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(SEEDS[arguments.target]):
            Path(corpus, f"seed-{index}").write_bytes(seed)
        options = {
            "max_total_time": arguments.seconds,
            "rss_limit_mb": MEMORY_CAP_MB,
            "timeout": 20,
            "max_len": 4096,
            "print_final_stats": 1,
            "artifact_prefix": FOUND / f"{arguments.target}-",
        }
        command = [sys.executable, "-m", "tests.core.wire.fuzz.worker", arguments.target, corpus]
        return subprocess.call(command + [f"-{name}={value}" for name, value in options.items()])


if __name__ == "__main__":
    sys.exit(main())
