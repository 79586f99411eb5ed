# Frameworks and inference engines, unchanged, with our backend in gloo's place.

enter engines
pip_install -e ".[test]" "${torch[@]}" --requirement tests/torch/engines/requirements.txt
# The engines' own requirements are many gigabytes of GPU code, which their CPU groups never use.
pip_install --no-deps --no-compile --requirement tests/torch/engines/engines.txt
python3 -m pytest -q --durations=0 --durations-min=1 tests/torch/engines "$@"
