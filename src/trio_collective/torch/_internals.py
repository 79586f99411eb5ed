"""Everything that depends on torch's private names, or on its version.

torch 2.13 has gloo written into the function that makes groups, so taking gloo's place means
wrapping that function. From 2.14 gloo is a plugin like any other, and a Python class may be a
`Backend`, which is what torch calls the part of a group that serves one kind of device.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Final, TypeVar

import torch
import torch.distributed as dist

_T = TypeVar("_T")
#: What torch calls to make a group, with its own options and the user's `pg_options`.
Creator = Callable[[Any, object], object]

_VERSION: Final = tuple(int(part) for part in torch.__version__.split(".")[:2])
HAS_PYTHON_BACKENDS: Final = _VERSION >= (2, 14)
DEVICES: Final = ["cpu", "cuda"]
_MAKE_GROUP: Final = "_new_process_group_helper"


def _unknown_torch(problem: str) -> RuntimeError:
    return RuntimeError(
        f"trio-collective cannot serve torch {torch.__version__}, which {problem}; "
        "use a version from 2.13 to 2.15"
    )


def _get(path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        raise _unknown_torch(f"has no torch.{path}") from None


if _VERSION < (2, 11):
    raise _unknown_torch("is too old")
_c10d: Final = _get("distributed.distributed_c10d")
_TorchBackend: Final = _get("_C._distributed_c10d.Backend")

# Making groups


def register(name: str, create: Creator) -> None:
    # A group keeps one backend of each type, so as a custom one we would displace any other.
    typed = {"_backend_type": dist.ProcessGroup.BackendType.GLOO} if HAS_PYTHON_BACKENDS else {}
    dist.Backend.register_backend(name, create, extended_api=True, devices=DEVICES, **typed)


def _arguments_of_new_group() -> dict[str, Any]:
    """The variables of torch's function that is making a group on this thread, if it is."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((dict(f.f_locals) for f in frames if f.f_code.co_name == _MAKE_GROUP), {})


def backends_of_new_group() -> dict[str, str]:
    """The backend for each device in the group being made, which torch does not tell a plugin."""
    if (config := _arguments_of_new_group().get("backend_config")) is None:
        raise _unknown_torch(f"does not make its groups in {_MAKE_GROUP}")
    return dict(config.get_device_backend_map())


def replace_gloo(create: Creator, on_real_gloo: Callable[[str], None]) -> None:
    """Have `create` make each group that is all gloo's, and report those that gloo still makes.

    A group that gloo shares with another backend stays as it is. torch would wrap our handles
    there, and its wrapper never says that a call has completed.
    """
    (_replace_plugin if HAS_PYTHON_BACKENDS else _wrap_group_maker)(create)
    gloo = _get("distributed.ProcessGroupGloo")
    construct = gloo.__init__

    def construct_and_report(*args: object, **kwargs: object) -> None:
        if group := _arguments_of_new_group():
            on_real_gloo(f"group {group['group_name']!r}, asked for as {group['backend']!r},")
        else:
            caller = traceback.extract_stack(limit=2)[0]
            on_real_gloo(f"the ProcessGroupGloo made at {caller.filename}:{caller.lineno}")
        construct(*args, **kwargs)

    gloo.__init__ = construct_and_report


def _replace_plugin(create: Creator) -> None:
    create_gloo = _get("distributed.distributed_c10d._create_gloo_process_group")

    def choose(options: Any, settings: object) -> object:
        all_gloo = set(backends_of_new_group().values()) == {"gloo"}
        return (create if all_gloo else create_gloo)(options, settings)

    register("gloo", choose)


def _wrap_group_maker(create: Creator) -> None:
    make_group = _get(f"distributed.distributed_c10d.{_MAKE_GROUP}")
    register("trio_as_gloo", create)

    @functools.wraps(make_group)
    def make_ours(*args: object, **kwargs: object) -> Any:
        call = inspect.signature(make_group).bind(*args, **kwargs)
        asked = call.arguments["backend"]
        config = _c10d.BackendConfig(asked)
        if set(config.get_device_backend_map().values()) != {"gloo"}:
            return make_group(*args, **kwargs)
        call.arguments["backend"] = "trio_as_gloo"
        group, store = make_group(*call.args, **call.kwargs)
        if store is not None:
            # These are what `get_backend` and `get_backend_config` read.
            _c10d._world.pg_map[group] = (asked, store)
            _c10d._world.pg_backend_config[group] = str(config)
        return group, store

    setattr(_c10d, _MAKE_GROUP, make_ours)


# The private methods of a group


class _BackendStandIn:
    """The base of our `Backend` before torch 2.14, where only Python code ever sees one."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = lambda: rank, lambda: size

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`_set_pg_timeout` passes over any backend that is not an instance of gloo's."""
        return dist.ProcessGroupGloo


BackendBase: Final[Any] = _TorchBackend if HAS_PYTHON_BACKENDS else _BackendStandIn


def backend_options(backend_name: str, timeout: timedelta) -> Any:
    return _TorchBackend.Options(backend_name, timeout)


def timeout_in(options: Any) -> timedelta:
    timeout: timedelta = options._timeout
    return timeout


def attach_backend(group: Any, backend: object) -> None:
    """Tell torch which devices `group` serves, and that `backend` serves them."""
    custom = group.BackendType.CUSTOM
    for device in map(torch.device, DEVICES):
        group._register_backend(device, custom, backend if HAS_PYTHON_BACKENDS else None)
    if HAS_PYTHON_BACKENDS:
        group._set_default_backend(custom)
    # For any device: torch asks about the one that the world is bound to, whatever that is.
    group._get_backend = lambda device: backend


def with_private_names(cls: type[_T]) -> type[_T]:
    """Let a class's methods answer to torch's private names for them too."""
    for private, public in {
        "_allgather_base": "all_gather_single",
        "_reduce_scatter_base": "reduce_scatter_single",
        "_set_default_timeout": "set_timeout",
        "_get_sequence_number_for_group": "count_calls",
        "_set_sequence_number_for_group": "count_calls",
        "_source_rank": "source_rank",
    }.items():
        if public in vars(cls):
            setattr(cls, private, vars(cls)[public])
    return cls


# The profiler

is_profiling: Final[Callable[[], bool]] = _get("autograd._profiler_enabled")


def begin_profiler_event(title: str, inputs: Sequence[Any]) -> Callable[[], None]:
    """Returns the function that ends the event, which any thread may call."""
    event = _get("_C._autograd._record_function_with_args_enter")(title, *inputs)
    ended = torch.futures.Future()
    # This carries the profiler's thread-local state over to the thread that ends the event.
    _get("ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction")(event, ended)
    return lambda: ended.set_result(None)
