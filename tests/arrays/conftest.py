from ..behaviour.conftest import memory, transport, virtual

__all__ = ["memory", "transport", "virtual"]
