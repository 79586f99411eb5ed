# The backend's tests on torch 2.14, which makes its groups in another way than 2.13 does.

enter torch-2.14
pip_install -e ".[test]" torch==2.14.1
if ! command -v ip >/dev/null; then
    apt-get update -qq
    apt-get install -qq --yes iproute2
fi
python3 -m pytest -q --long tests/torch "$@"
# This build of torch takes 5 GB.
rm -rf "$scratch/torch-2.14"
