"""Recording and merging traces, and checking them against the Trace Event Format."""

import itertools
import json
from collections import defaultdict

import attrs

from trio_collective._trace.merging import merge


@attrs.frozen
class Slice:
    rank: str
    track: str
    name: str
    start: int
    end: int
    details: dict


def read_slices(path):
    """A trace's slices, after checking what the format asks of its events."""
    names, slices, by_thread = {}, [], defaultdict(list)
    for event in json.loads(path.read_text())["traceEvents"]:
        assert type(event["pid"]) is int and type(event["name"]) is str
        if event["ph"] == "M":
            if event["name"] != "process_sort_index":
                assert event["name"] == ("thread_name" if "tid" in event else "process_name")
                names[event["pid"], event.get("tid")] = event["args"]["name"]
            continue
        assert event["ph"] == "X" and event["ts"] >= 0 and event["dur"] >= 0
        rank = names[event["pid"], None].partition(" (")[0]
        track = names[event["pid"], event["tid"]]
        end = event["ts"] + event["dur"]
        slices.append(Slice(rank, track, event["name"], event["ts"], end, event["args"]))
        by_thread[event["tid"]].append((event["ts"], end))
    for spans in by_thread.values():
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(spans))), "slices overlap"
    return slices


def merged(directory):
    """The report, and the slices."""
    output = directory / "trace.json"
    return merge(directory, output), read_slices(output)


def delays_by_rank(report):
    return {int(who.split()[1]): round(seconds, 1) for who, seconds in report.delays}


def file_of(directory, rank):
    [path] = directory.glob(f"rank{rank}-*")
    return path


def change_header(path, change):
    first, rest = path.read_text().split("\n", 1)
    header = json.loads(first)
    path.write_text(json.dumps(header | change(header)) + "\n" + rest)
