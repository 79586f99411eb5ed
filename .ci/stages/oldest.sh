# The in-process tests on the oldest libraries that pyproject.toml admits.

enter oldest
# Each "name>=version" that the package itself or its arrays need, as "name==version".
python3 - <<'PYTHON' | tee "$scratch/oldest.txt"
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["numpy"]:
    print(requirement.replace(">=", "=="))
PYTHON
pip_install --constraint "$scratch/oldest.txt" -e ".[test]"
trio-collective check -n 4
test_in_process --deselect=tests/codecs/test_pickle.py::test_variable_length_string "$@" # numpy 2
