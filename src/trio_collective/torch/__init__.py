"""A backend for `torch.distributed`. Importing this module registers it under the name "trio"."""

# First, because under `as-gloo` the import of torch ends by importing the modules below.
import torch.distributed  # noqa: F401

from ._plugin import register as _register
from ._plugin import replace_gloo

__all__ = ["replace_gloo"]

_register()
