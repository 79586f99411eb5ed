"""Runs every Python example in the README and the docs, and follows their links."""

import re
from pathlib import Path

import pytest

from .manual import find_examples, run_example

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    example
    for page in PAGES
    if page.name != "tutorial.md"  # Its programs need each other, so it has a test of its own.
    for example in find_examples(page.name, page.read_text())
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path):
    run_example(code, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_ci_runs_the_test_command_of_the_readme():
    command = 'python3 -m pip install --quiet -e ".[test]" && python3 -m pytest'
    assert command in (ROOT / "README.md").read_text()
    assert command in (ROOT / ".ci/stages/suite.sh").read_text()
