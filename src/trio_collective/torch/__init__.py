"""A backend for `torch.distributed`. Importing this module registers it under the name "trio"."""

import torch.distributed

from ._group import NAME, create_group

__all__: list[str] = []


def _register() -> None:
    """Also the target of the entry point `torch.distributed.backends`."""
    torch.distributed.Backend.register_backend(
        NAME, create_group, extended_api=True, devices=["cpu"]
    )


_register()
