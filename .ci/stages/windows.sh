# Windows's Python under wine: in-process tests, and a mesh and a replica with a Linux member.

if ! command -v wine >/dev/null; then
    apt-get update -qq
    apt-get install -qq --yes --no-install-recommends wine wine64 >/dev/null
fi
enter main
pip_install -e ".[test]"

windows=$scratch/windows packages=$scratch/windows/Lib/site-packages
# Python 3.12 crashes wine 8.
micromamba create --quiet --yes --prefix "$windows" --channel conda-forge --platform win-64 python=3.11
# These are packages for Linux's layout, and wine could take their folder for Lib.
rm -rf "${windows:?}/lib"
# pip judges requirements by this platform, so those that only Windows has are named too.
# Later builds of cryptography need a DLL that wine 8 lacks.
pip_install --target "$packages" --platform win_amd64 --python-version 3.11 --only-binary :all: \
    --requirement tests/platforms/requirements.txt cffi colorama tzdata cryptography==42.0.5
echo "Z:$PWD/src" >"$packages/trio_collective.pth"
cp tests/platforms/wine_sitecustomize.py "$packages/sitecustomize.py"

export WINEPREFIX=$scratch/wine WINEDEBUG=-all WINEPATH="Z:$windows/Library/bin"
# Install no .NET, browser or menu entries, and use the C library that came with Python.
export WINEDLLOVERRIDES="mscoree=;mshtml=;winemenubuilder.exe=;ucrtbase=n,b"
trap 'wineserver --wait' EXIT
wine winecfg -v win10

export TESTS_MAY_LACK='torch|Windows|Linux|POSIX'
# Python under wine cannot start if its output is a file, hence the pipes.
wine "$windows/python.exe" -m pytest -q -m "not long" -p tests.platforms.sampling \
    @tests/platforms/in-process.txt "$@" </dev/null 2>&1 | cat
python3 -m tests.platforms.mixed tcp wine "$windows/python.exe" </dev/null 2>&1 | cat
