# A user's installation, from a wheel and from a git URL.

enter wheel
python3 -m pip wheel --quiet --no-deps --wheel-dir "$scratch/dist" .
install_and_check "$scratch"/dist/*.whl
enter git
install_and_check "git+file://$PWD"
