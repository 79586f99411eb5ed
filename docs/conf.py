"""Builds the manual as a site: `python3 -m sphinx -W docs docs/_build`."""

import importlib.metadata

from sphinx.ext.autodoc.mock import mock

project = "trio-collective"
release = importlib.metadata.version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.intersphinx", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_show_copyright = False

# Links between the pages use the anchors that GitHub gives to headings, so they work in both.
myst_heading_anchors = 4

# A name in single backticks in a docstring becomes a link, if there is a page for it.
default_role = "py:obj"
autodoc_default_options = {"members": True, "member-order": "bysource"}
python_maximum_signature_line_length = 88

# The backend's docstrings need no real torch, but importing it checks torch's version.
with mock(["torch"]):
    importlib.import_module("torch").__version__ = "2.13.0"
    importlib.import_module("trio_collective.torch")

# The inventory lists the names of trio's to which we link, so that a build needs no network.
intersphinx_mapping = {"trio": ("https://trio.readthedocs.io/en/stable/", "trio.inv")}


def hide_generator(app, what, name, obj, options, signature, returns):
    """A context manager is written as a generator, whose return type would mislead the reader."""
    is_block = what == "function" and "AsyncIterator" in (returns or "")
    return signature, None if is_block else returns


def setup(app):
    app.connect("autodoc-process-signature", hide_generator)
