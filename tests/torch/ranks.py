"""Runs a function as every rank of a job, in processes forked from one that has imported torch."""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import time
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

import trio_collective.torch  # noqa: F401

PATIENCE = timedelta(seconds=60)
#: In place of the result of a rank whose process ended without one.
DIED = "died"


class RankFailed(Exception):
    pass


class Job:
    """What the ranks share apart from torch."""

    def __init__(self, context, size, folder, port):
        self.size, self.folder, self.rank, self._port = size, folder, None, port
        self._barrier, self._event = context.Barrier(size), context.Event()

    @functools.cached_property
    def store(self):
        return dist.TCPStore("127.0.0.1", self._port, timeout=PATIENCE)

    def init(self, backend="trio", **options):
        dist.init_process_group(
            backend, None, PATIENCE, self.size, self.rank, self.store, **options
        )

    def meet(self):
        self._barrier.wait(PATIENCE.seconds)

    def signal(self):
        self._event.set()

    def wait_for_signal(self):
        assert self._event.wait(PATIENCE.seconds)


def _be_rank(function, job, rank, pipe):
    job.rank = rank
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        pipe.send((function(job), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
        raise


def _serve_store():
    # Left to itself, torch would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())


def run_ranks(size, function, *, method="forkserver", seconds=100):
    """Each rank's `function(job)`. Raises `RankFailed` as soon as one raises, or time is up."""
    context = multiprocessing.get_context(method)
    if method == "forkserver":
        context.set_forkserver_preload([__name__, "pytest"])
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        store = _serve_store()
        job = Job(context, size, stack.enter_context(tempfile.TemporaryDirectory()), store.port)
        pipes, processes = {}, []
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_be_rank, args=(function, job, rank, theirs))
            with theirs:
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes[stack.enter_context(ours)] = rank
            processes.append(process)

        results = [DIED] * size
        while pipes:
            ready = multiprocessing.connection.wait(pipes, max(0, deadline - time.monotonic()))
            if not ready:
                raise RankFailed(f"ranks {sorted(pipes.values())} did not end in {seconds} s")
            for pipe in ready:
                rank = pipes.pop(pipe)
                with contextlib.suppress(EOFError):
                    results[rank], failure = pipe.recv()
                    if failure:
                        raise RankFailed(f"rank {rank}: {failure}")
        for rank, process in enumerate(processes):
            process.join(max(0, deadline - time.monotonic()))
            if results[rank] != DIED and process.exitcode != 0:
                raise RankFailed(f"rank {rank}'s process ended with {process.exitcode}")
        return results


def on_ranks(size, *, init=True, dying=()):
    """Make a test of a function of a `Job`. Its further arguments are pytest's to fill."""

    def decorate(function):
        @functools.wraps(function)
        def test(**arguments):
            body = functools.partial(_call, function.__module__, function.__name__, init, arguments)
            results = run_ranks(size, body)
            assert [rank for rank, result in enumerate(results) if result == DIED] == [*dying]

        signature = inspect.signature(function)
        test.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
        return test

    return decorate


def _call(module, name, init, arguments, job):
    function = getattr(importlib.import_module(module), name).__wrapped__
    warnings.simplefilter("error")
    if init:
        job.init()
    function(job, **arguments)
