"""One collective call: what each member passes, and the model of what it must get back."""

import functools
import random

import attrs
import numpy as np

from trio_collective import Reduce

from ...api.arrays import model

#: The calls that move bytes. Each has a twin for objects.
MOVES = ("broadcast", "all_gather", "gather", "scatter", "all_to_all")
ROOTED = ("broadcast", "gather", "scatter")
#: The calls that move arrays, and all the reductions.
ARRAY_CALLS = tuple(model.CALLS)
OPERATORS = tuple(op.name for op in Reduce)
#: What a reduction can be given.
FORMS = ("int", "float", "ints", "floats", "int32 array", "float64 array")

_NOISE = random.Random(0).randbytes(2**21)


def noise(length, *key):
    """Bytes that depend on the ints in `key`, so that another call's would not pass for them."""
    start = hash(key) % (len(_NOISE) - length)
    return _NOISE[start : start + length]


@attrs.frozen
class Collective:
    #: Tells this call's data from every other's.
    serial: int
    method: str
    group: int | str
    members: tuple[int, ...]
    #: The length of the longest payload, in bytes.
    size: int = 0
    root: int = 0
    op: str = "SUM"
    form: str = "int"
    label: int | str | None = None
    #: If set, members that only receive ask again and again, at first for so many seconds.
    poll: float | None = None

    @property
    def ranks(self):
        return self.members

    @property
    def pattern(self):
        return self.method.removesuffix("_object").removesuffix("_array")

    @property
    def _operator(self):
        """`op`, unless it would refuse this form or overflow."""
        refused = {"int32 array": ["MEAN"], "int": ["PRODUCT"], "ints": ["PRODUCT"]}
        return Reduce["MIN" if self.op in refused.get(self.form, ["AND", "OR", "XOR"]) else self.op]

    async def run(self, actor, lane):
        group = actor.mesh.group(self.group, self.members).on_lane(lane)
        only_receives = self.pattern in ("broadcast", "scatter") and group.index != self.root
        result = await actor.call(
            (self.method, self.group),
            lambda: self._make(group),
            poll=self.poll if only_receives else None,
        )
        actor.expect(_comparable(result) == _comparable(self._expected(group.index)), self)

    async def _make(self, group):
        if self.method in ARRAY_CALLS:
            values, out = self._argument(group.index), None
            if isinstance(values, np.ndarray) and (self.serial + group.index) % 2:
                out = self._in_place(values, group.index)
            options = {"out": out, "label": self.label}
            return await model.make(
                group, self.method, values, self.root, self._operator, **options
            )
        method = functools.partial(getattr(group, self.method), label=self.label)
        if self.pattern in ROOTED:
            method = functools.partial(method, root=self.root)
        match self.pattern:
            case "barrier":
                return await method()
            case "all_gather_i64":
                return await method(self._numbers(group.index, "ints"))
        one_each = self.pattern in ("scatter", "all_to_all")
        targets = range(group.size) if one_each else [0]
        items = [self._item(group.index, target) for target in targets]
        if self.method in MOVES and self.serial % 2:
            items = [bytearray(item) for item in items]
        try:
            return await method(items if one_each else items[0])
        finally:
            # The buffers are ours again. Whatever still read them would send the wrong bytes.
            for item in items:
                if isinstance(item, bytearray):
                    item[:] = bytes(len(item))

    def _item(self, source, target):
        length = self.size - hash((self.serial, target, source)) % (self.size // 2 + 1)
        payload = noise(length, self.serial, source, target)
        return payload if self.method in MOVES else {"from": source, "data": payload}

    def _argument(self, index):
        form = self.form
        if self.method in model.MOVES and "array" not in form:
            form = "int32 array"
        if self.method not in model.BY_ROW:
            return self._numbers(index, form)
        rows = [self._numbers(index, form, row) for row in range(len(self.members))]
        return np.stack(rows) if "array" in form else rows

    def _in_place(self, values, index):
        if self.pattern in ("all_gather", "gather"):
            return np.empty((len(self.members), *values.shape), values.dtype)
        return values[index] if self.pattern in ("scatter", "reduce_scatter") else values

    def _numbers(self, index, form, row=0):
        count = 1 if form in ("int", "float") else self.size // 8
        if form in ("ints", "floats"):
            count = min(count, 500)
        ints = np.frombuffer(noise(8 * count, self.serial, index, row), np.int64)
        # Thirds round, so a sum in any other order has other bits.
        values = ints / 3 if "float" in form else ints.view(np.int32) if "32" in form else ints
        if "array" in form:
            return values.copy()
        return values.tolist() if form.endswith("s") else values.item()

    def _expected(self, index):
        everyone = range(len(self.members))
        if self.method in ARRAY_CALLS:
            given = [self._argument(source) for source in everyone]
            return model.expected(self.method, given, index, self.root, self._operator)
        match self.pattern:
            case "barrier":
                return None
            case "broadcast":
                return self._item(self.root, 0)
            case "scatter":
                return self._item(self.root, index)
            case "gather" if index != self.root:
                return None
            case "gather" | "all_gather":
                return [self._item(source, 0) for source in everyone]
            case "all_to_all":
                return [self._item(source, index) for source in everyone]
            case "all_gather_i64":
                return [self._numbers(source, "ints") for source in everyone]


def _comparable(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return type(value), value
