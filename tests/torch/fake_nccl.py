import importlib
from unittest import mock

import torch


def stand_in_for_nccl():
    """Register torch's backend "fake", and within the block let a world be bound to "cuda:0"."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    return mock.patch.multiple(
        torch.accelerator,
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        device_count=lambda: 1,
    )
