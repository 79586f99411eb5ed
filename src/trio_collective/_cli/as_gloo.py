"""`trio-collective as-gloo`, which runs a command with our backend in gloo's place.

Python imports a module named `sitecustomize` as it starts, if it finds one. The folder `startup`
holds ours, and `PYTHONPATH` carries that folder to every Python process that the command starts.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def as_gloo(command: Sequence[str]) -> int:
    """Become `command`, so that its signals and its exit status need no passing on."""
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH", "")]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    try:
        if sys.platform == "win32":
            # There, exec would give the shell its prompt back while the command still runs.
            return subprocess.call(command, env=variables)
        # Python ignores these two, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], list(command), variables)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        print(f"trio-collective: cannot start {command[0]!r}: {reason}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
