"""Runs seeds, and keeps count of what they covered."""

import os
import warnings
from collections import Counter

import attrs

from trio_collective import causes
from trio_collective.testing import simulated

from .oracle import Violation, judge
from .plan import Kind, Plan, draw_plan
from .running import History, carry_out


def seed_to_replay():
    text = os.environ.get("TRIO_COLLECTIVE_SEED")
    return int(text) if text else None


@attrs.frozen
class Result:
    plan: Plan
    history: History
    allowances: set


def run_seed(seed):
    """Draw, run and judge one seed. What it raises has notes that say what happened."""
    plan = draw_plan(seed)
    with warnings.catch_warnings():
        # This is how a cluster reports a socket that a rank left open.
        warnings.simplefilter("error")
        history = simulated([seed])(carry_out, plan)
    try:
        return Result(plan, history, judge(plan, history))
    except Violation as violation:
        violation.add_note(describe(plan, history))
        violation.add_note(f"to replay it, set TRIO_COLLECTIVE_SEED={seed}")
        raise


def describe(plan, history):
    setting = attrs.asdict(plan, recurse=False, filter=lambda field, _: field.name != "program")
    lines = [", ".join(f"{name}={value}" for name, value in setting.items())]
    for number, phase in enumerate(plan.program):
        lines += [
            f"phase {number}, lane {lane!r}: {step}" for lane in phase for step in phase[lane]
        ]
    lines.append(f"struck at {history.struck_at}, with the victim's stage {history.stage}")
    for actor in history.actors:
        fate = "crashed" if actor.crashed else "cancelled" if actor.block.cancelled_caught else None
        lines.append(f"rank {actor.rank} left at {actor.left_at}: {fate or repr(actor.error)}")
    return "\n".join(lines)


@attrs.frozen
class Tally:
    drawn: Counter = attrs.Factory(Counter)
    #: By kind of fault and stage of its victim.
    struck: Counter = attrs.Factory(Counter)
    #: By kind of fault and type of cause.
    reported: Counter = attrs.Factory(Counter)
    #: By kind of fault and allowance.
    allowed: Counter = attrs.Factory(Counter)

    def add(self, result):
        kind, history = result.plan.fault.kind, result.history
        self.drawn[kind] += 1
        if stage := "body" if history.came_to_rest else history.stage:
            self.struck[kind, stage] += 1
        errors = [actor.error for actor in history.actors if actor.error and not actor.crashed]
        self.reported.update({(kind, type(cause)) for error in errors for cause in causes(error)})
        self.allowed.update((kind, allowance) for allowance in result.allowances)

    def __str__(self):
        def row(counter, kind, name):
            counts = sorted((name(key), n) for (of, key), n in counter.items() if of is kind)
            return [f"{key}: {count}" for key, count in counts]

        lines = []
        for kind in Kind:
            lines.append(f"{kind.value}: {self.drawn[kind]} passed")
            if struck := row(self.struck, kind, str):
                lines.append("  struck in " + ", ".join(struck))
            if reported := row(self.reported, kind, lambda cause: cause.__name__):
                lines.append("  reported as " + ", ".join(reported))
            allowed = row(self.allowed, kind, lambda allowance: allowance.value)
            lines += [f"  allowed that {entry}" for entry in allowed]
        return "\n".join(lines)
