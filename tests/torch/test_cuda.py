"""CUDA tensors, on a stand-in for a GPU. `on_gpu.py` makes the same checks on a real one.

The stand-in is as lazy as a GPU may be. A kernel runs only when someone waits for it, through an
event or its stream, so a copy that is made without that wait finds stale memory.
"""

import contextlib
import threading
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

from .ranks import on_ranks  # noqa: E402
from .test_failures import failure_of  # noqa: E402


class Stream:
    def __init__(self, device=None, priority=0):
        self.kernels, self.done = [], 0

    def run_until(self, count):
        while self.done < count:
            self.done += 1
            self.kernels[self.done - 1]()

    def synchronize(self):
        self.run_until(len(self.kernels))

    def record_event(self):
        return Event(self, len(self.kernels))


class Event:
    def __init__(self, stream, count):
        self.synchronize = lambda: stream.run_until(count)


class Current(threading.local):
    stream = Stream()


current = Current()


@contextlib.contextmanager
def using(stream):
    before, current.stream = current.stream, stream
    yield
    current.stream = before


class OnGPU(torch.Tensor):
    is_cpu, is_cuda = False, True

    @property
    def data(self):
        return self

    @property
    def memory(self):
        return self.as_subclass(torch.Tensor)

    def launch(self, kernel):
        current.stream.kernels.append(lambda: kernel(self.memory))

    def copy_(self, source):
        self.launch(lambda memory: memory.copy_(source))


def on_gpu(*values):
    torch.cuda.Stream, torch.cuda.stream, torch.cuda.device = Stream, using, contextlib.nullcontext
    torch.cuda.current_stream = lambda device: current.stream
    return torch.tensor(values, dtype=torch.float32).as_subclass(OnGPU)


@on_ranks(2)
def test_a_call_sees_what_its_callers_stream_had_queued_and_nothing_later(job):
    tensor, later = on_gpu(0, 0), []
    with using(Stream()):
        tensor.launch(lambda memory: memory.fill_(job.rank + 1))
        work = dist.all_reduce(tensor, async_op=True)
        tensor.launch(later.append)
    work.wait()
    assert (tensor.memory.tolist(), later) == ([3, 3], [])
    assert work.result()[0] is tensor


@on_ranks(2)
def test_queued_calls_on_one_tensor_build_on_each_other(job):
    tensor, gathered = on_gpu(job.rank + 1), [on_gpu(0), torch.zeros(1)]
    dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(tensor, async_op=True)
    dist.all_gather(gathered, tensor, async_op=True).get_future().wait()
    assert (gathered[0].memory.item(), gathered[1].item()) == (6, 6)


@on_ranks(2)
def test_a_tensor_is_sent_from_one_gpu_to_another(job):
    tensor = on_gpu(0)
    tensor.launch(lambda memory: memory.fill_(job.rank + 5))
    (dist.recv if job.rank else dist.send)(tensor, 1 - job.rank)
    assert tensor.memory.item() == 5


@on_ranks(1)
def test_a_stream_that_never_gets_there_holds_up_no_other_group_and_times_out(job):
    group, tensor = dist.new_group(), on_gpu(0)
    group.set_timeout(timedelta(seconds=0.2))
    tensor.launch(lambda memory: job.wait_for_signal())
    work = dist.all_reduce(tensor, group=group, async_op=True)
    dist.barrier()
    assert "a tensor was not ready within 0.2 s" in failure_of(work.wait)[0]
    job.signal()
