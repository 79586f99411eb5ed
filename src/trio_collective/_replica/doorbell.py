"""How idle members sleep: on a mailbox, until one of them needs a round and rings it."""

import contextlib

import trio

from .._codecs import Pickle
from .._core import CollectiveErrorGroup, Mesh
from .requests import Requests


class Doorbell:
    def __init__(self, mesh: Mesh, requests: Requests) -> None:
        self._mesh, self._requests = mesh, requests
        self._mailbox = mesh.mailbox("the replica's doorbell", codec=Pickle())
        self._sleep = trio.CancelScope()
        #: The rank whose ring ended the last sleep.
        self._heard: int | None = None

    @property
    def stop_requested(self) -> bool:
        return self._mesh.stop_requested

    def wake(self) -> None:
        """Say that this member needs a round."""
        self._sleep.cancel()

    async def wake_for_stop(self) -> None:
        with contextlib.suppress(CollectiveErrorGroup):  # The rounds report the mesh's failure.
            await self._mesh.wait_stop_requested()
        self.wake()

    async def wait(self) -> bool:
        """Sleep until some member needs a round, and return whether this one rang for it."""
        while not (self._requests.need_a_round or self.stop_requested):
            with trio.CancelScope() as self._sleep:
                self._heard = (await self._mailbox.receive()).source
                return False
        for rank in range(self._mesh.size):
            if rank != self._mesh.rank:
                await self._mailbox.send(None, to=rank)
        return True

    async def clear(self, ringers: list[int]) -> None:
        """Take the other rings for this round, since several members may ring at once."""
        for rank in ringers:
            if rank not in (self._mesh.rank, self._heard):
                await self._mailbox.receive(source=rank)
        self._heard = None
