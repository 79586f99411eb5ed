"""How `run` merges its ranks' output."""

import os
import subprocess

import pytest

from .support import CLI, complete, finish, linux_only, ranks, read_lines, read_until, started


def test_each_stream_keeps_to_itself_with_labels_of_one_width():
    result = complete([*CLI, "run", "-n", "11", "sh", "-c", "echo out; echo err >&2"])
    assert sorted(result.stdout.splitlines()) == [f"[{rank:2}] out" for rank in range(11)]
    assert sorted(result.stderr.splitlines()) == [f"[{rank:2}] err" for rank in range(11)]


def test_lines_written_in_pieces_stay_whole():
    source = """
        for _ in range(20):
            for descriptor in (1, 2):
                for _ in range(100):
                    os.write(descriptor, str(rank).encode() * 1000)
                os.write(descriptor, b"\\n")
    """
    lines = complete(ranks(3, source), stderr=subprocess.STDOUT).stdout.splitlines()
    assert sorted(lines) == [f"[{n}] " + str(n) * 100_000 for n in range(3) for _ in range(40)]


def test_huge_lines_lose_nothing_and_never_mix():
    lines = complete(ranks(2, "print('ab'[rank] * 5_000_000)")).stdout.splitlines()
    for label, letter in [("[0] ", "a"), ("[1] ", "b")]:
        pieces = [line.removeprefix(label) for line in lines if line.startswith(label)]
        assert "".join(pieces) == letter * 5_000_000


def test_a_line_without_end_is_not_held_for_ever():
    with started(ranks(1, "os.write(1, b'x' * 2_000_000); signal.pause()")) as job:
        assert read_until(job.stdout.fileno(), b"x") == "[0] x"
        job.terminate()
        assert finish(job).stdout.rstrip("x\n") == ""


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (b"no newline", "[0] no newline\n"),
        (b"\n\n", "[0] \n[0] \n"),
        (b"a\tb \xc3\xa9\n", "[0] a\tb \xe9\n"),
        (b"a\r\nb\rc\r", "[0] a\n[0] b\n[0] c\n"),
        (b"\x1b[2J\x00\xff\xc3", "[0] \\x1b[2J\\x00\\xff\\xc3\n"),
    ],
)
def test_output_stays_text(written, shown):
    assert complete(ranks(1, f"os.write(1, {written!r})"), encoding=None).stdout == shown.encode()


def test_a_python_ranks_lines_arrive_while_it_runs():
    with started(ranks(1, "print('early'); signal.pause()")) as job:
        assert read_lines(job, 1) == ["[0] early"]


def test_a_terminal_sees_a_prompt():
    screen, terminal = os.openpty()
    try:
        with started(ranks(1, "print(input('name? '))"), stdin=terminal, stdout=terminal) as job:
            assert read_until(screen, b"? ") == "[0] name? "
            os.write(screen, b"me\n")
            assert read_until(screen, b"me\r\nme\r\n") == "me\r\nme\r\n"
            assert finish(job).returncode == 0
    finally:
        os.close(screen)
        os.close(terminal)


def test_a_reader_that_leaves_ends_the_job_as_in_any_pipeline():
    with started([*CLI, "run", "-n", "2", "yes"]) as job:
        read_lines(job, 1)
        job.stdout.close()
        assert job.wait() == 141
        assert job.stderr.read().endswith("failed first: it was killed by SIGPIPE\n")


def test_a_reader_that_stalls_does_not_keep_the_job_from_stopping():
    with started([*CLI, "run", "-n", "2", "yes"], stderr=subprocess.STDOUT) as job:
        read_lines(job, 1)
        job.terminate()
        assert job.wait() == 143


def test_closed_standard_streams_are_no_failure():
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    assert complete([*closing, *ranks(2, "print(sys.stdin.read())")]).returncode == 0


@linux_only
def test_lost_output_is_a_failure():
    with open("/dev/full", "w") as full:
        result = complete([*CLI, "run", "-n", "1", "echo", "hello"], stdout=full)
    assert result.returncode == 1
    assert "cannot write the ranks' output: No space left on device" in result.stderr
