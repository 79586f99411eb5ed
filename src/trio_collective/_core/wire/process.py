"""What a hello says about its sender's process, so that peers can tell whether to poll for it."""

import attrs
from attrs.validators import ge, matches_re, max_len


@attrs.frozen
class ProcessInfo:
    """A process, and the processors that it may use. The defaults mean that nothing is known."""

    #: Differs between processes. A process id would not do: every container has its own pid 1.
    token: str = attrs.field(default="", validator=max_len(64))
    #: The cores that it may run on, as a mask in hexadecimal. Bit 0 is the host's first core.
    cores: str = attrs.field(default="0", validator=matches_re(r"[0-9a-f]{1,2048}"))
    #: Its cgroup's limit on CPU time, in thousandths of a core, or 0 if it has none.
    quota: int = attrs.field(default=0, validator=ge(0))

    @property
    def core_mask(self) -> int:
        return int(self.cores, 16)
