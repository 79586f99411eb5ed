from unittest.mock import Mock

import pytest

from trio_collective import wrap_streams
from trio_collective._core.engine import scope


async def test_an_error_while_the_engine_is_built_comes_out_as_itself(monkeypatch):
    refusal = PermissionError("a sandbox refuses a system call")
    monkeypatch.setattr(scope, "Engine", Mock(side_effect=refusal))
    with pytest.raises(PermissionError) as raised:
        async with wrap_streams(0, {}):
            pass
    assert raised.value is refusal
