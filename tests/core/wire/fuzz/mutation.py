"""Changes to lines of JSON that keep them JSON, which changes to bytes seldom do."""

import json

from .. import golden, spec

_INTS = [-(2**64) + 1, -(2**63), -1, 0, 1, 2, 3, 4095, 4096, 2**16, 2**31, 2**63, 2**64 - 1]
_TEXTS = ["", "L", "Lx", "Mm", "end", "\0", "\n\x1b[2J", "\ud800", "é" * 70, "x" * 300, "::1", "%s"]


def _slots(value):
    """Each container in `value`, with each of its keys."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from _slots(value[key])


_SPARE_PARTS = [
    spec.to_json(container[key])
    for container, key in _slots(
        [json.loads(body) for _, body in (golden.CONTROL | golden.HANDSHAKE).values()]
    )
]


def mutate_lines(data, rng):
    """Return `data` with one value changed, dropped or repeated; None if it is not JSON."""
    try:
        messages = [json.loads(line) for line in data[1:].split(b"\n")]
        container, key = rng.choice([*_slots(messages)])
    except (ValueError, RecursionError):
        return None
    old, roll = container[key], rng.random()
    if roll < 0.15:
        del container[key]
    elif roll < 0.3 and isinstance(container, list):
        container.insert(rng.randrange(len(container)), old)
    elif roll < 0.8 and isinstance(old, int | str):
        container[key] = rng.choice(_TEXTS if isinstance(old, str) else _INTS)
    else:
        container[key] = json.loads(rng.choice(_SPARE_PARTS))
    mode = bytes([rng.randrange(256)]) if rng.random() < 0.2 else data[:1]
    return mode + b"\n".join(map(spec.to_json, messages))
