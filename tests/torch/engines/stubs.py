"""Stands in for the packages that an engine imports, but that its CPU groups never call."""

import importlib.machinery
import sys
import types
from unittest import mock


class _Anything(type):
    """Each name in a stub is a class, so that it can be inherited from, called and subscripted."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _make_class(name)

    def __call__(cls, *arguments, **options):
        return mock.MagicMock()

    def __getitem__(cls, key):
        return cls


def _make_class(name):
    return _Anything(name, (), {})


class _Module(types.ModuleType):
    __version__ = "0.0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _make_class(name)


class _Finder:
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, path=None, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in self._packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def stub(*packages):
    sys.meta_path.insert(0, _Finder(packages))
