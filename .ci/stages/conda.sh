# The in-process tests on conda-forge's newest Python.

micromamba create --quiet --yes --prefix "$scratch/conda-forge" --channel conda-forge python
enter conda "$scratch/conda-forge/bin/python3"
python3 --version
install_and_check .
pip_install -e ".[test]"
test_in_process "$@"
