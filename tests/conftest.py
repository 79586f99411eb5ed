import os
import re
import site
import tempfile

import hypothesis
import pytest
import trio

# The tests start hundreds of processes. Compiling the package again, and starting numpy's threads,
# would be half of what each of them costs.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Give the run a home of its own, since a mesh keeps the user's key there."""
    home = tempfile.TemporaryDirectory(prefix="home-")
    config.add_cleanup(home.cleanup)
    # Python and rustup find what the user installed through the home, so these keep the real one.
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.setdefault("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
    os.environ.update(HOME=home.name, USERPROFILE=home.name)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")
    parser.addoption("--schedules", type=int, help="run each test in this many task orders")


def pytest_generate_tests(metafunc):
    if count := metafunc.config.getoption("schedules"):
        metafunc.parametrize("_seed_the_scheduler", range(count), indirect=True)


@pytest.fixture(autouse=True)
def _seed_the_scheduler(request):
    """By the test's id, so that a failure can be repeated. pytest-trio has the tasks shuffled."""
    trio._core._run._r.seed(request.node.nodeid)


def pytest_xdist_auto_num_workers(config):
    """None, which leaves it to xdist, for the whole suite. Workers only delay a few tests."""
    whole_suite = config.args_source is not config.ArgsSource.ARGS and not config.option.keyword
    return None if whole_suite else 0


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("long"):
            # Under coverage, and beside another long test, some take minutes.
            item.add_marker(pytest.mark.timeout(600))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("long"):
        pytest.skip("a long check: pass --long to run it")


# Their processes run what other tests cover, and measuring doubles the time that they take.
_UNMEASURED = {
    *("launchers", "test_pages", "test_gloo", "test_typing"),
    *("test_across_hosts", "test_other_launchers"),
}


@pytest.fixture(scope="module", autouse=True)
def _limit_coverage(request):
    with pytest.MonkeyPatch.context() as patch:
        if _UNMEASURED.intersection(request.module.__name__.split(".")):
            patch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)
        yield


def _forbid_skip(report):
    """CI installs every peer and launcher, so there a skip means that a check did not run."""
    pattern = os.environ.get("TESTS_MAY_LACK")
    # Only the reason counts: the rest of a skip's report is its file and line.
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
    allowed = pattern and re.search(pattern, reason)
    if report.skipped and os.environ.get("TESTS_MUST_NOT_SKIP") and not allowed:
        report.outcome = "failed"
        report.longrepr = f"skipped, with TESTS_MUST_NOT_SKIP set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))
