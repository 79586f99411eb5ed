"""How torch comes to make a group of ours: under the name "trio", or in gloo's place."""

import functools
import os
import sys
from typing import Any, Final

import torch.distributed as dist

from .._core import Settings
from . import _internals as internals
from ._groups import Backend, ProcessGroup
from ._mesh import GroupMesh, GroupRequest

_GLOO: Final = "gloo"
_TLS_KEY: Final = "TRIO_COLLECTIVE_TLS_KEY"


def register() -> None:
    """Also the target of the entry point `torch.distributed.backends`."""
    internals.register("trio", _create)


@functools.cache
def replace_gloo() -> None:
    """Serve every group that this process asks for as ``"gloo"`` from now on.

    Such a group answers to the name ``"gloo"``, since frameworks test for it, while its
    ``name()`` says ``"trio"``. The first one is announced on stderr, and so is each group that has
    to stay on gloo. Groups that exist already are left alone, and a second call does nothing.

    ``trio-collective as-gloo COMMAND`` calls this in every Python process of a command.

    Raises:
        RuntimeError: This version of torch makes its groups in a way that is not known here.
    """
    internals.replace_gloo(_create_as_gloo, lambda group: _say(f"{group} stays on gloo"))


def _create(options: Any, settings: object) -> ProcessGroup | Backend:
    """What torch calls for each new group. `settings` is the caller's `pg_options`."""
    backends = internals.backends_of_new_group()
    if set(backends.values()) == {"trio"}:
        if not isinstance(settings, Settings | None):
            raise TypeError(
                "the trio backend's pg_options must be a trio_collective.Settings, "
                f"not {settings!r}"
            )
        return ProcessGroup(_join(options, settings, "trio"))
    asked = ",".join(f"{device}:{backend}" for device, backend in backends.items())
    if not internals.HAS_PYTHON_BACKENDS or _GLOO in backends.values():
        raise ValueError(
            f"{asked!r} cannot be one group: trio shares a group only from torch 2.14, and never "
            'with gloo. Leave trio out of it, and add a new_group(backend="trio")'
        )
    return Backend(_join(options, settings, "trio"))


def _create_as_gloo(options: Any, settings: object) -> ProcessGroup:
    _announce(os.getpid())
    return ProcessGroup(_join(options, settings, _GLOO))


def _join(options: Any, settings: object, backend_name: str) -> GroupMesh:
    if not isinstance(settings, Settings):
        # DeviceMesh and others make groups on the user's behalf, which must not lose TLS.
        world = dist.group.WORLD
        settings = world.mesh.request.settings if isinstance(world, ProcessGroup) else None
    # A job that has told gloo to use TLS must not find its tensors sent in the clear.
    wants_tls = backend_name == _GLOO and os.environ.get("GLOO_DEVICE_TRANSPORT") == "TCP_TLS"
    if wants_tls and not (settings and settings.tls) and not os.environ.get(_TLS_KEY, "").strip():
        raise ValueError(
            "GLOO_DEVICE_TRANSPORT asks for TLS, which trio-collective has not been set up for: "
            f"set TRIO_COLLECTIVE_TLS_CERTIFICATE, {_TLS_KEY} and TRIO_COLLECTIVE_TLS_AUTHORITY"
        )
    request = GroupRequest(
        store=options.store,
        name=options.group_id,
        ranks=tuple(options.global_ranks_in_group or range(options.group_size)),
        index=options.group_rank,
        timeout=options.timeout,
        settings=settings,
        backend_name=backend_name,
    )
    return GroupMesh(request)


@functools.cache
def _announce(process: int) -> None:
    _say(f"serving gloo's groups in process {process}")


def _say(message: str) -> None:
    # In one write, so that the lines of several ranks do not run into each other.
    print(f"trio-collective: {message}\n", end="", file=sys.stderr, flush=True)
