# The tests in which threads matter, and the behaviour of calls, on a Python without the GIL.

micromamba create --quiet --yes --prefix "$scratch/no-gil" --channel conda-forge \
    python-freethreading=3.14
enter free-threaded "$scratch/no-gil/bin/python3"
# Otherwise an extension that is not marked as safe would turn the GIL back on.
export PYTHON_GIL=0
install_and_check .
pip_install -e ".[test]"
export TESTS_MAY_LACK=torch
python3 -m pytest -q -m "not long" -p tests.platforms.sampling \
    @tests/platforms/free-threaded.txt "$@"
