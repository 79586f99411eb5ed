"""Point-to-point messages: any number of tasks at once, and no sequence numbers."""

import trio
from trio.lowlevel import cancel_shielded_checkpoint, enable_ki_protection

from .._errors import PeerClosed
from .._tag import MAIL_RECEIVE, MAIL_SEND, Tag
from .._wire.limits import OVERHEAD
from .channel import Inbox
from .core import Engine
from .waiting import Route, Wait
from .writer import Message


class _MailWait(Wait):
    def __init__(self, engine: Engine, route: Route, kind: str, rank: int | None) -> None:
        self._engine, self._route, self._kind, self._rank = engine, route, kind, rank
        super().__init__(quiet=kind == MAIL_RECEIVE)

    @property
    def tag(self) -> Tag:
        return Tag(self._kind, self._route.name, 0)

    def awaited(self) -> list[int]:
        return [] if self._rank is None else [self._rank]

    async def pause(self) -> None:
        engine, route = self._engine, self._route
        engine.watch(self)
        route.waits[self] = None
        started = engine.now()
        try:
            await self.sleep()
        finally:
            del route.waits[self]
            route.waited += engine.now() - started
        if engine.closed:
            await engine.evict()


class Post:
    """This rank's end of one mailbox."""

    def __init__(self, engine: Engine, route: Route) -> None:
        self._engine, self._route = engine, route
        self._own = Inbox(engine.rank, route, engine.settings.window)
        engine.own_inboxes.append(self._own)
        self._inboxes = [
            self._own if rank == engine.rank else engine.peers[rank].channel(route.key)
            for rank in range(engine.size)
        ]
        # Sources take turns, so that a busy one cannot starve the others.
        self._next = 0

    @enable_ki_protection
    async def send(self, payload: bytes, to: int) -> None:
        engine = self._engine
        await engine.start_call()
        wait = _MailWait(engine, self._route, MAIL_SEND, to)
        if to == engine.rank:
            await self._send_to_self(payload, wait)
        else:
            await self._send_to_peer(payload, to, wait)
        self._route.calls += 1
        await cancel_shielded_checkpoint()

    async def _send_to_self(self, payload: bytes, wait: _MailWait) -> None:
        own = self._own
        while own.admitted - own.consumed > own.window:
            await wait.pause()
        own.admitted += len(payload) + OVERHEAD
        own.deliver(b"", 0, payload)

    async def _send_to_peer(self, payload: bytes, to: int, wait: _MailWait) -> None:
        engine = self._engine
        peer = engine.peers[to]
        channel = peer.channel(self._route.key)
        outgoing = channel.send(Message(engine.wire, self._route.key, b"", 0, payload), wait)
        if outgoing is None:
            return
        started = engine.now()
        try:
            while not outgoing.done:
                if peer.finished and outgoing in channel.blocked:
                    raise engine.failing(PeerClosed(to, wait.tag))
                await wait.pause()
        except BaseException as error:
            channel.withdraw(outgoing)
            if outgoing.in_last_piece and isinstance(error, trio.Cancelled):
                # The writer has its own copy of the rest, so the message counts as sent.
                return
            if outgoing.started and not outgoing.in_last_piece:
                engine.abandon(wait.tag, [to], relayed=False)
            raise
        finally:
            channel.waited += engine.now() - started

    @enable_ki_protection
    async def receive(self, source: int | None, *, until_all_finish: bool) -> tuple[int, bytes]:
        """Take a message. With `until_all_finish`, raise `EndOfChannel` once none can come."""
        engine = self._engine
        await engine.start_call()
        # The turn is given up first, so that nothing can come between taking and returning.
        await cancel_shielded_checkpoint()
        if engine.closed:
            await engine.evict()
        await trio.lowlevel.checkpoint_if_cancelled()
        wait = _MailWait(engine, self._route, MAIL_RECEIVE, source)
        while (inbox := self._with_mail(source)) is None:
            self._check_senders(source, wait, until_all_finish)
            await wait.pause()
        self._route.calls += 1
        return inbox.rank, inbox.take()[2]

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

    def _check_senders(self, source: int | None, wait: _MailWait, until_all_finish: bool) -> None:
        engine = self._engine
        if source == engine.rank:
            return
        senders = engine.peers.values() if source is None else [engine.peers[source]]
        if all(peer.finished for peer in senders):
            if until_all_finish:
                raise trio.EndOfChannel
            if senders:
                engine.fail(
                    *(PeerClosed(rank, wait.tag) for rank in sorted(p.rank for p in senders))
                )
                raise engine.error()
