"""A small call takes few turns of the event loop, each of which gives up the GIL."""

import pytest
import trio

from ..calls import COLLECTIVES
from ..transports import Fake, messages_sent


class Steps(trio.abc.Instrument):
    """Notes how many messages a rank has sent, each time that the calling task yields."""

    def __init__(self, mesh):
        self._mesh, self._task, self.sent = mesh, trio.lowlevel.current_task(), []

    def after_task_step(self, task):
        if task is self._task:
            self.sent.append(messages_sent(self._mesh))


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_a_late_member_sends_its_frames_and_then_yields_once(kind):
    async def body(mesh):
        await trio.sleep(mesh.rank)
        steps = Steps(mesh)
        trio.lowlevel.add_instrument(steps)
        await COLLECTIVES[kind](mesh.world)
        trio.lowlevel.remove_instrument(steps)
        return steps.sent, messages_sent(mesh)

    sent_at_each_yield, sent_in_all = Fake().run(2, body)[1]
    assert sent_at_each_yield == [sent_in_all]
