"""Point-to-point messages.

Mail travels on the same channels as a collective's frames, under the same credit, but it has no
signature or sequence number, and any number of tasks may send and receive at once. Mail from a
rank to itself goes straight into an inbox of its own.
"""

import math
from collections.abc import Sequence
from typing import Final

import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from ..errors import Abandoned, PeerClosed
from ..links.polling import Poller
from ..tag import MAIL_RECEIVE, MAIL_SEND, Tag
from ..wire.base import Format
from ..wire.limits import OVERHEAD
from .channel import Channel, Inbox
from .state import State
from .waits import Queue, SimpleWait, Wait, Waits
from .writer import SMALL, Outgoing, Parcel

#: Seconds for which a waiting receive goes on after its senders have finished, before it fails
#: the mesh. They may have finished for a stop, for which this rank is about to cancel the receive.
_RECEIVERS_GRACE: Final = 1.0


class MailEnd:
    """This rank's end of one mailbox.

    Invariants:
    - There is no checkpoint between taking a message and returning it, so none is ever lost.
    - A receiver sleeps only while there is no mail for it. Each message wakes the first receiver
      that waits for its source, and the first that waits for any source.
    """

    def __init__(
        self,
        own: Inbox,
        channels: Sequence[Channel],
        wire: Format,
        state: State,
        waits: Waits,
        poller: Poller | None,
    ) -> None:
        self._own, self._route, self._channels = own, own.route, {c.rank: c for c in channels}
        self._state, self._waits, self._poller = state, waits, poller
        self._inboxes = sorted([own, *channels], key=lambda inbox: inbox.rank)
        self._wire = wire
        self._tags = {kind: Tag(kind, own.route.name, 0) for kind in (MAIL_SEND, MAIL_RECEIVE)}
        # Sources take turns, so that a busy one cannot starve the others.
        self._next = 0

    @enable_ki_protection
    async def send(self, payload: bytes, to: int) -> None:
        if self._state.halted:
            await self._state.refuse()
        await checkpoint_if_cancelled()
        if (channel := self._channels.get(to)) is None:
            await self._send_to_self(payload)
        else:
            size, frame, sent = len(payload), b"", 0
            if size <= SMALL:
                frame = self._wire.head(self._route.key, b"", 0, size, size) + payload
                sent = channel.send_frame(frame, size, size + OVERHEAD)
            if not 0 < sent == len(frame):
                await self._send_parcel(payload, channel, frame[sent:] if sent else b"")
        self._route.calls += 1
        await cancel_shielded_checkpoint()

    async def _send_to_self(self, payload: bytes) -> None:
        own = self._own
        if own.over_window:
            wait = self._new_wait(MAIL_SEND, own.rank)
            with self._waits.during(wait, self._route):
                while own.over_window:
                    await self._sleep(wait, own.room)
        own.admitted += len(payload) + OVERHEAD
        own.deliver(b"", 0, payload)
        if not own.over_window:
            own.room.wake_first()

    async def _send_parcel(self, payload: bytes, channel: Channel, rest: bytes) -> None:
        wait = self._new_wait(MAIL_SEND, channel.rank)
        outgoing = Outgoing(Parcel(self._route.key, b"", 0, payload), wait)
        channel.send(outgoing, rest)
        if outgoing.done:
            return
        try:
            with self._waits.during(wait, self._route):
                while not outgoing.done:
                    if channel.never_takes(outgoing):
                        raise self._state.failing(PeerClosed(channel.rank, wait.tag))
                    await self._sleep(wait, None)
        except BaseException as error:
            channel.withdraw(outgoing)
            if outgoing.in_last_piece and isinstance(error, trio.Cancelled):
                # The writer has its own copy of the rest, so the message counts as sent.
                return
            if outgoing.started and not outgoing.in_last_piece:
                cause = Abandoned(self._own.rank, wait.tag, (channel.rank,))
                self._state.abandon(cause)
            raise
        finally:
            channel.waited += self._waits.now() - wait.began

    @enable_ki_protection
    async def receive(self, source: int | None, *, until_all_finish: bool) -> tuple[int, bytes]:
        """Take a message. With `until_all_finish`, raise `EndOfChannel` once none can come."""
        state = self._state
        if state.halted:
            await state.refuse()
        await checkpoint_if_cancelled()
        grace = 0 if self._have_finished(source) else _RECEIVERS_GRACE
        # Yield to other tasks now, since that is no longer safe once a message has been taken.
        if not await self._poll(source):
            await cancel_shielded_checkpoint()
        if state.closed:
            await state.evict()
        await checkpoint_if_cancelled()
        inbox = self._with_mail(source)
        if inbox is None:
            inbox = await self._wait_for_mail(source, None if until_all_finish else grace)
        self._route.calls += 1
        return inbox.rank, inbox.take()[2]

    async def _poll(self, source: int | None) -> bool:
        """Poll for mail, if only one link can bring it. Return whether this polled at all."""
        if source is None and len(self._channels) == 1:
            source = 1 - self._own.rank
        channel, poller = self._channels.get(-1 if source is None else source), self._poller
        if channel is None or channel.ready or poller is None or not poller.begin(1):
            return False
        try:
            while True:
                channel.peer.link.poll(poller)
                await cancel_shielded_checkpoint()
                if channel.ready or self._own.ready or not poller.another_turn():
                    return True
        finally:
            poller.end(hit=channel.ready > 0)

    def _have_finished(self, source: int | None) -> bool:
        if source is not None:
            return source in self._channels and self._channels[source].peer.finished
        return all(channel.peer.finished for channel in self._channels.values())

    async def _wait_for_mail(self, source: int | None, grace: float | None) -> Inbox:
        """Sleep until there is mail, and return the inbox that has it.

        If the senders have all finished, this fails the mesh after `grace` seconds. With a `grace`
        of None, it raises `EndOfChannel` instead.
        """
        senders = [rank for rank in self._channels if source in (None, rank)]
        queue = self._route.receivers.setdefault(source, Queue())
        wait, give_up_at = self._new_wait(MAIL_RECEIVE, source), math.inf
        with self._waits.during(wait, self._route):
            while (inbox := self._with_mail(source)) is None:
                if self._have_finished(source):
                    if grace is None:
                        raise trio.EndOfChannel
                    if senders:
                        give_up_at = min(give_up_at, self._waits.now() + grace)
                if self._waits.now() >= give_up_at:
                    raise self._state.failing(*(PeerClosed(rank, wait.tag) for rank in senders))
                with trio.move_on_at(give_up_at):
                    await self._sleep(wait, queue)
        return inbox

    def _with_mail(self, source: int | None) -> Inbox | None:
        inboxes = self._inboxes
        if source is not None:
            return inboxes[source] if inboxes[source].ready else None
        for offset in range(len(inboxes)):
            inbox = inboxes[(self._next + offset) % len(inboxes)]
            if inbox.ready:
                self._next = inbox.rank + 1
                return inbox
        return None

    def _new_wait(self, kind: str, rank: int | None) -> Wait:
        ranks = [] if rank is None else [rank]
        # Waiting for mail is how a worker idles, so it is never logged as a stall.
        quiet = kind == MAIL_RECEIVE
        return SimpleWait(self._tags[kind], ranks.copy, self._waits.now(), quiet=quiet)

    async def _sleep(self, wait: Wait, queue: Queue | None) -> None:
        await (wait.sleep() if queue is None else queue.sleep(wait))
        if self._state.closed:
            await self._state.evict()
