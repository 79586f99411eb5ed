# What can be checked for macOS and Windows without running there: the types, and the workflow.

enter main
pip_install -e ".[test]" mypy==2.5.0
# Shared memory is used on Linux alone, and `trio-collective run` needs POSIX.
linux_only='/links/shared/'
posix_only='/_cli/(run|job|processes|output)\.py'
mypy --strict --follow-imports=silent --platform darwin --exclude "$linux_only"
mypy --strict --follow-imports=silent --platform win32 --exclude "$linux_only|$posix_only"

micromamba create --quiet --yes --prefix "$scratch/actionlint" --channel conda-forge actionlint
"$scratch/actionlint/bin/actionlint" .github/workflows/*.yml
