"""The package's public names."""

import inspect
import typing

import pytest

import trio_collective


@pytest.mark.parametrize("name", trio_collective.__all__)
def test_a_public_name_shows_as_public_and_its_annotations_resolve(name):
    public = getattr(trio_collective, name)
    assert public.__module__ == "trio_collective"
    members = vars(public).values() if inspect.isclass(public) else []
    functions = [getattr(m, "fget", None) or getattr(m, "__func__", m) for m in members]
    for annotated in (public, *filter(inspect.isfunction, functions)):
        assert typing.get_type_hints(annotated).keys() >= inspect.get_annotations(annotated).keys()
