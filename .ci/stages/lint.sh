# Style, types and the import contracts.

enter main
pip_install -e ".[test]" ruff==0.17.8 mypy==2.5.0 import-linter
ruff check .
ruff format --check .
mypy --strict
lint-imports
