"""Which call a frame belongs to."""

from typing import Final

import attrs

from .._text import printable

# The kinds of tag that describe a wait which is not a collective.
END: Final = "end"
STOP: Final = "wait_stop_requested"
MAIL_SEND: Final = "mailbox.send"
MAIL_RECEIVE: Final = "mailbox.receive"


@attrs.frozen
class Tag:
    """Describes one call: everything about it on which the members must agree.

    Tags appear in errors such as `Desync`, and in `MeshStatistics`. A tag prints like the call
    that it describes, as in `call 41, all_reduce(MAX, int64[3])`.
    """

    #: The name of the method, such as `"broadcast"`.
    kind: str
    #: The group's id; for a mailbox call, the mailbox's name.
    group: int | str
    #: The call's position among its group's calls on its lane, from 1.
    sequence: int
    #: The group's ranks. Empty where the wire, or a list of recent calls, leaves them out.
    members: tuple[int, ...] = ()
    #: The root's member index, if the call has a root.
    root: int | None = None
    #: The name of the `Reduce` operator, in a reduction.
    op: str | None = None
    #: The element type: `"int64"` or `"float64"` for Python's numbers, and a name such as
    #: `"numpy.float32"` for an array or a tensor.
    dtype: str | None = None
    #: The array's shape; `(length,)` for a list, and `()` for one number.
    shape: tuple[int, ...] | None = None
    #: The `label` that the caller passed.
    label: int | str | None = None
    #: The lane's name, which is empty for the default lane.
    lane: str = ""
    #: Whether this rank refused the call for a bad argument, and so sent nothing.
    refused: bool = False

    def __str__(self) -> str:
        if self.kind == END:
            return "the end of the block"
        arguments = []
        if self.op is not None:
            arguments.append(self.op)
        if self.dtype is not None:
            arguments.append(f"{self.dtype}{list(self.shape) if self.shape else ''}")
        if self.root is not None:
            arguments.append(f"root={self.root}")
        if self.label is not None:
            arguments.append(f"label={self.label!r}")
        call = printable(f"{self.kind}({', '.join(arguments)})")
        return f"call {self.sequence}, {call}" if self.sequence else call


def locate(tag: Tag) -> str:
    """Where a call is made, as words to append: " in group 'tp' on lane 'metrics'"."""
    if tag.kind in (END, STOP):
        return ""
    if tag.kind in (MAIL_SEND, MAIL_RECEIVE):
        return f" on mailbox {tag.group!r}"
    return f" in group {tag.group!r}" + (f" on lane {tag.lane!r}" if tag.lane else "")


def spell(tag: Tag) -> str:
    """Describe a call together with its group and lane."""
    return f"{tag}{locate(tag)}"
