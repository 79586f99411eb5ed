# ARM's Python under qemu: in-process tests, and a mesh and a replica with an x86-64 member.

if ! command -v qemu-aarch64 >/dev/null; then
    apt-get update -qq
    apt-get install -qq --yes --no-install-recommends qemu-user >/dev/null
fi
enter main
pip_install -e ".[test]"

arm=$scratch/arm packages=$scratch/arm/lib/python3.12/site-packages
create=(micromamba create --quiet --yes --channel conda-forge --platform linux-aarch64)
"${create[@]}" --prefix "$arm" python=3.12
"${create[@]}" --prefix "$arm-system" 'sysroot_linux-aarch64>=2.28'
pip_install --target "$packages" --upgrade --python-version 3.12 --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --requirement tests/platforms/requirements.txt uvloop
echo "$PWD/src" >"$packages/trio_collective.pth"

# Python takes this script for its executable, so the processes that it starts are emulated too.
cat >"$arm/bin/emulated" <<SCRIPT
#!/bin/sh
exec qemu-aarch64 -L "$arm-system/aarch64-conda-linux-gnu/sysroot" -0 "\$0" "$arm/bin/python3.12" "\$@"
SCRIPT
chmod +x "$arm/bin/emulated"
unset PYTHONDONTWRITEBYTECODE

export TESTS_MAY_LACK='torch|x86'
"$arm/bin/emulated" -m pytest -q -m "not long" -p tests.platforms.sampling \
    @tests/platforms/arm.txt "$@"
python3 -m tests.platforms.mixed "unix socket" "$arm/bin/emulated"
