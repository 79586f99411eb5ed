# Every test, long ones included, with branch coverage.

enter main
pip_install "${torch[@]}" mpich mpi4py "pytest-cov>=7"
if ! command -v ip >/dev/null || ! command -v strace >/dev/null; then
    apt-get update -qq
    apt-get install -qq --yes iproute2 strace
fi
tests/core/connect/launchers/install

if [[ -e ../shared/reference/build ]]; then
    TS_COLLECTIVE_PEER=$(../shared/reference/build "$scratch/reference")
    export TS_COLLECTIVE_PEER
else
    echo "There is no ../shared/reference, so the tests against the Rust crate are left out."
    set -- --ignore=tests/core/wire/crate "$@"
fi

set -- --long --cov --cov-report= --durations=10 "$@"
# The README's test command.
python3 -m pip install --quiet -e ".[test]" && python3 -m pytest "$@" || exit 1

echo "Branch coverage, of the files that have least:"
coverage report --sort=cover | sed -n '1p; 3,14p; /^TOTAL/p'
