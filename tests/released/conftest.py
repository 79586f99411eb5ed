import pytest

from ..cli.support import complete, python
from .release import FILES


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The folder in which the release is unpacked."""
    folder = tmp_path_factory.mktemp("release")
    for name, content in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="session")
def as_released(release):
    """The variables with which a process imports the release, and not today's package."""
    variables = {"PYTHONPATH": str(release / "src")}
    found = complete(python("import trio_collective; print(trio_collective.__file__)"), variables)
    assert found.stdout.startswith(str(release)), found
    return variables
