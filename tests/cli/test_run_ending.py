"""Signals, and how `run` leaves no process behind."""

import os
import signal
import subprocess

import pytest

from .support import (
    all_ending,
    complete,
    finish,
    linux_only,
    python,
    ranks,
    read_lines,
    read_until,
    started,
)

# Reports each signal. SIGUSR2 ends it, and so marks the point by which a duplicate would have come.
LISTEN = """
    heard = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, heard | {signal.SIGUSR2})
    print("ready")
    while (number := signal.sigwait(heard | {signal.SIGUSR2})) != signal.SIGUSR2:
        print(number.name)
"""

# Starts a child in its own group and a daemon outside it, then prints their ids and its own.
FAMILY = """
    import subprocess
    sleepers = [subprocess.Popen(["sleep", "600"], start_new_session=new) for new in (False, True)]
    print(os.getppid(), os.getpid(), *(sleeper.pid for sleeper in sleepers))
    signal.pause()
"""


def read_pids(job, size):
    return [[int(word) for word in line.split()[1:]] for line in read_lines(job, size)]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1"])
def test_a_signal_reaches_every_rank_once(name):
    with started(ranks(2, LISTEN, "--grace", "inf")) as job:
        read_lines(job, 2)
        job.send_signal(signal.Signals[name])
        assert sorted(read_lines(job, 2)) == [f"[0] {name}", f"[1] {name}"]
        job.send_signal(signal.SIGUSR2)
        result = finish(job)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_ctrl_c_at_a_terminal_reaches_every_rank_once():
    at_terminal = python("""
        import fcntl, termios
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.execv(sys.argv[1], sys.argv[1:])
    """)
    # A rank that has no controlling terminal cannot hear from one directly.
    source = (
        "    import subprocess; assert subprocess.run(': 2>&- </dev/tty', shell=True).returncode"
    )
    keyboard, terminal = os.openpty()
    try:
        command = [*at_terminal, *ranks(2, source + LISTEN, "--grace", "inf")]
        with started(command, stdin=terminal) as job:
            read_lines(job, 2)
            os.write(keyboard, b"\x03")
            assert sorted(read_lines(job, 2)) == ["[0] SIGINT", "[1] SIGINT"]
            job.send_signal(signal.SIGUSR2)
            assert finish(job).stdout == ""
    finally:
        os.close(keyboard)
        os.close(terminal)


def test_ctrl_z_suspends_the_ranks_too():
    source = """
        heard = {signal.SIGTSTP, signal.SIGCONT}
        signal.pthread_sigmask(signal.SIG_BLOCK, heard)
        print("ready")
        for _ in heard:
            print(signal.sigwait(heard).name)
    """
    with started(ranks(1, source), process_group=0) as job:
        read_lines(job, 1)
        job.send_signal(signal.SIGTSTP)
        assert read_lines(job, 1) == ["[0] SIGTSTP"]
        assert os.WIFSTOPPED(os.waitpid(job.pid, os.WUNTRACED)[1])
        job.send_signal(signal.SIGCONT)
        assert finish(job).stdout == "[0] SIGCONT\n"


def test_a_signal_that_is_ignored_stays_ignored():
    source = "print(signal.getsignal(signal.SIGHUP).name, signal.getsignal(signal.SIGTERM).name)"
    assert complete(["nohup", *ranks(1, source)]).stdout == "[0] SIG_IGN SIG_DFL\n"


def test_a_rank_that_ignores_sigterm_gets_it_once_and_is_killed():
    with started(ranks(1, LISTEN, "--grace", "1")) as job:
        read_lines(job, 1)
        job.terminate()
        result = finish(job)
    assert (result.returncode, result.stdout) == (137, "[0] SIGTERM\n")
    assert result.stderr.endswith("stopped by SIGTERM; rank 0 was killed by SIGKILL\n")


def test_survivors_get_sigterm_and_then_sigkill():
    source = """
        if rank == 2:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("ready")
        sys.exit(int(input())) if rank == 0 else signal.pause()
    """
    with started(ranks(3, source, "--grace", "1"), stdin=subprocess.PIPE) as job:
        read_lines(job, 3)
        _, stderr = job.communicate("3\n")
    assert job.returncode == 3
    assert stderr.splitlines() == [
        "trio-collective: sending SIGTERM to ranks 1 and 2",
        "trio-collective: sending SIGKILL to rank 2",
        "trio-collective: rank 0 failed first: it exited with status 3",
    ]


@linux_only
def test_survivors_may_finish_within_the_grace_period():
    source = """
        import time
        print(os.getpid())
        if rank == 1:
            sys.exit(3)
        failed = input()
        while os.path.exists(f"/proc/{failed}"):
            time.sleep(0.01)
        print("saved")
    """
    with started(ranks(2, source, "--grace", "inf"), stdin=subprocess.PIPE) as job:
        failed = max(read_lines(job, 2)).split()[1]
        stdout, _ = job.communicate(failed + "\n")
    assert (job.returncode, stdout) == (3, "[0] saved\n")


@linux_only
def test_a_program_under_a_shell_may_clean_up_after_the_shell_has_died():
    source = """
        import time
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        shell = os.getppid()
        print("ready")
        signal.sigwait({signal.SIGTERM})
        while os.path.exists(f"/proc/{shell}"):
            time.sleep(0.01)
        print("saved")
    """
    launcher = ranks(1, "", "--grace", "inf")[: -len(python(""))]
    with started([*launcher, "sh", "-c", '"$@"; true', "sh", *python(source)]) as job:
        read_until(job.stdout.fileno(), b"ready\n")
        job.terminate()
        assert finish(job).stdout == "[0] saved\n"


@linux_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_nothing_outlives_the_launcher(name):
    with started(ranks(2, FAMILY, "--grace", "0.2")) as job:
        first, second = read_pids(job, 2)
        with all_ending({*first, *second}):
            job.send_signal(signal.Signals[name])


@linux_only
def test_nothing_outlives_ranks_that_succeed():
    source = FAMILY.replace("signal.pause()", "input()")
    with started(ranks(1, source), stdin=subprocess.PIPE) as job:
        [pids] = read_pids(job, 1)
        with all_ending(pids):
            job.communicate("\n")
    assert job.returncode == 0


@linux_only
@pytest.mark.parametrize("launcher_too", [False, True])
def test_ranks_do_not_outlive_their_supervisor(launcher_too, tmp_path):
    source = FAMILY.replace("(False, True)", "()" if launcher_too else "(False,)")
    with started(ranks(1, source), {"TMPDIR": str(tmp_path)}) as job:
        [[supervisor, *others]] = read_pids(job, 1)
        with all_ending(others):
            if launcher_too:
                job.send_signal(signal.SIGSTOP)
            os.kill(supervisor, signal.SIGKILL)
            if launcher_too:
                job.kill()
        assert finish(job).returncode == (-signal.SIGKILL if launcher_too else 137)


def test_ctrl_c_inside_the_programs_own_nursery_is_status_130():
    source = """
        import trio

        async def main():
            async with trio.open_nursery():
                print("up")
                await trio.sleep_forever()

        trio.run(main)
    """
    with started(ranks(1, source)) as process:
        read_lines(process, 1)
        process.send_signal(signal.SIGINT)
        result = finish(process)
    assert "BaseExceptionGroup" in result.stderr and result.returncode == 130
