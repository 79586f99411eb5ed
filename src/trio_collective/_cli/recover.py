"""``trio-collective recover``."""

import sys
from pathlib import Path

from .._replica import recover_directory
from .._text import printable


def recover(directory: Path) -> int:
    """Make `directory` the start of a new team, say what to do next, and return the exit status."""
    # People name the file that they restored as readily as its folder.
    directory = (directory.parent if directory.name == "log.db" else directory).absolute()
    try:
        generation, position = recover_directory(directory)
    except (OSError, ValueError) as error:
        print(f"trio-collective: {printable(str(error))}", file=sys.stderr)
        return 1
    print(
        f"{printable(str(directory))} now starts a new team, with the state that it had at entry "
        f"{position:,}, in generation {generation}.\n"
        "Stop every member of the old team. Then start one voter with this directory, and every "
        "other member with an empty one. The new team begins once every voter has started."
    )
    return 0
