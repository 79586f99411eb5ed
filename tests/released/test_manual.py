"""Programs from the released manual, on today's package."""

import contextlib
import sqlite3
import types

import pytest

from ..cli.support import linux_only
from ..examples.support import processes
from ..manual import find_examples, run_example
from .release import FILES

RELEASED = [
    example
    for name, content in FILES.items()
    if name.endswith(".md")
    for example in find_examples(name, content.decode())
]


@pytest.mark.long
@pytest.mark.parametrize("code", RELEASED)
def test_example_runs(code, tmp_path):
    run_example(code, tmp_path)


def example(release, name):
    return types.SimpleNamespace(__file__=str(release / "docs/examples" / name))


@linux_only
def test_the_scheduling_loop_serves_requests_and_stops(release):
    with processes(example(release, "scheduling_loop.py"), 4) as ranks:
        ranks.wait_for(0, "finished request")
        ranks.ranks[3].terminate()
        assert all("stopped after" in log for log in ranks.last_logs())


@linux_only
def test_the_job_service_outlives_a_worker_and_stops(release, tmp_path):
    path = tmp_path / "jobs.db"
    with processes(example(release, "job_service.py"), 2, path) as ranks:
        ranks.wait_for(0, "metrics by rank")
        ranks.kill(1)
        ranks.wait_for(0, "forming the mesh again")
        ranks.start(1)
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("INSERT INTO jobs (input) VALUES ('hello')")
        ranks.wait_for(0, "finished job 1\n")
        ranks.ranks[1].terminate()
        assert all(log.endswith("stopped\n") for log in ranks.last_logs())
