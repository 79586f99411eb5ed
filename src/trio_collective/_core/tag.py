"""Which call a frame belongs to."""

from typing import Final

import attrs

from .._text import printable

# Kinds that stand for something other than a collective.
END: Final = "end"
STOP: Final = "wait_stop_requested"
MAIL_SEND: Final = "mailbox.send"
MAIL_RECEIVE: Final = "mailbox.receive"


@attrs.frozen
class Tag:
    """Everything about a call on which its members must agree. It prints like the call."""

    kind: str
    #: The group's id; for a mailbox call, the mailbox's name.
    group: int | str
    #: The call's position among its group's calls on its lane, from 1.
    sequence: int
    #: Empty where the wire, or a summary of recent calls, leaves the members out.
    members: tuple[int, ...] = ()
    root: int | None = None
    op: str | None = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    label: int | str | None = None
    #: Empty for the default lane.
    lane: str = ""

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
    """A call, and where it is made."""
    return f"{tag}{locate(tag)}"
