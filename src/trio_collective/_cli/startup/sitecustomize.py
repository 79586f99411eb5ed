"""Run as each Python process starts under `trio-collective as-gloo`.

It arranges for `replace_gloo` to be called if the program ever imports torch. Any Python on the
machine may run this file, also one that lacks this package, so it imports next to nothing.
"""

from __future__ import annotations

import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _TorchFinder:
    """Finds torch as the other finders would, and replaces gloo once torch has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        others = [finder for finder in finders if not isinstance(finder, _TorchFinder)]
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        loader: Any = spec and spec.loader
        if loader is not None:
            import_torch = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                import_torch(module)
                if module.__name__ == "torch":  # One loader may serve many modules.
                    _replace_gloo()

            loader.exec_module = exec_module
        return spec


def _replace_gloo() -> None:
    try:
        # Not from the package itself, which may be what is importing torch at this moment.
        from trio_collective.torch._plugin import replace_gloo
    except ImportError as error:
        sys.stderr.write(f"trio-collective: all groups of {sys.executable} stay on gloo: {error}\n")
    else:
        replace_gloo()


def _run_the_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and the program may have its own."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _TorchFinder())
_run_the_hidden_sitecustomize()
