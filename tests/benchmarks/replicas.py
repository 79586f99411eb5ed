"""`python -m tests.benchmarks.replicas`: three members of a replica, beside three of etcd.

Both keep their files in one temporary folder, so set TMPDIR to choose the disk. etcd is taken from
the PATH, or from the variable ETCD. Its client speaks gRPC to the leader over one connection, with
frames that were built beforehand, and parses no more of an answer than its length. No gRPC library
could be faster. One row uses etcd's HTTP gateway instead, through `http.client`. A replica's
clients are tasks in one member, since that is how it is used.
"""

import base64
import contextlib
import http.client
import json
import os
import secrets
import shutil
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio

from trio_collective import open_replica

ROUNDS, KILLS, IDLE_SECONDS = 15, 9, 5
SMALL, LARGE = 5_000, 500_000
#: Enough for the log to outgrow the large state, so that its snapshot is paid for.
LONG_RUN = 300_000


def pair(number):
    return f"job-{number % SMALL:08}", f"{number:032}"


def put(state, command):
    key, value = command
    state[key] = value


async def member(size, directory, address, *voters):
    """Reads `CLIENTS COUNT` from each line, and says when that began and ended, and who is in."""

    async def client(numbers):
        for number in numbers:
            await replica.submit(pair(number))

    state = {f"job-{n:08}": f"{n:032}" for n in range(int(size))}
    async with open_replica(address, voters, directory, state=state, apply=put) as replica:
        del state
        while line := await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True):
            clients, count = map(int, line.split())
            numbers, began = iter(range(count)), time.monotonic()
            async with trio.open_nursery() as nursery:
                for _ in range(clients):
                    nursery.start_soon(client, numbers)
            if not clients:
                await replica.wait_until(lambda: len(replica.generation.members) == len(voters))
            # Linux's monotonic clock is the same in every process.
            print(began, time.monotonic(), flush=True)


class Replicas:
    def __init__(self, stack, folder, size):
        # Not at the top, since members would then spend their start on importing pytest.
        from ..cli.support import started
        from ..core.connect.support import reserved

        voters = [stack.enter_context(reserved()) for _ in range(3)]
        secret = {"TRIO_COLLECTIVE_SECRET": secrets.token_hex()}

        def start(n):
            arguments = [str(size), folder / f"replica-{size}-{n}", voters[n], *voters]
            command = [sys.executable, "-m", __spec__.name, *arguments]
            return stack.enter_context(started(command, secret, stdin=subprocess.PIPE))

        self.start, self.members = start, [start(n) for n in range(3)]
        self.wait_for_all()

    def ask(self, n, clients, count):
        print(clients, count, file=self.members[n].stdin, flush=True)
        answer = self.members[n].stdout.readline()
        assert answer, self.members[n].stderr.read()
        return [float(word) for word in answer.split()]

    def wait_for_all(self):
        for n in range(3):
            self.ask(n, 0, 0)

    def seconds_each(self, clients, count):
        began, ended = self.ask(0, clients, count)
        return (ended - began) / count

    def seconds_after_kill(self, victim):
        killed_at = time.monotonic()
        self.members[victim].kill()
        # One that has died before it has the command cannot help to acknowledge it.
        self.members[victim].wait()
        _, acknowledged_at = self.ask((victim + 1) % 3, 1, 1)
        self.members[victim] = self.start(victim)
        self.wait_for_all()
        time.sleep(1.1)  # A team backs off from generations that fail within a second.
        return acknowledged_at - killed_at

    def idle_share(self):
        def cpu_seconds(process):
            threads = Path(f"/proc/{process.pid}/task").iterdir()
            return sum(int((one / "schedstat").read_text().split()[0]) for one in threads) / 1e9

        before = [*map(cpu_seconds, self.members)]
        time.sleep(IDLE_SECONDS)
        after = map(cpu_seconds, self.members)
        return max(b - a for a, b in zip(before, after, strict=True)) / IDLE_SECONDS


class Etcd:
    DATA, HEADERS, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 4, 6, 8
    END_STREAM = ACK = 1
    END_HEADERS = 4

    def __init__(self, stack, folder, program):
        from ..cli.support import started

        with contextlib.ExitStack() as held:
            sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(6)]
            ports = [sock.getsockname()[1] for sock in sockets]
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        cluster = ",".join(f"m{n}={urls[3 + n]}" for n in range(3))
        for n in range(3):
            command = [program, f"--name=m{n}", f"--data-dir={folder / f'etcd-{n}'}"]
            command += [f"--{kind}-client-urls={urls[n]}" for kind in ("listen", "advertise")]
            command += [
                f"--{kind}-peer-urls={urls[3 + n]}" for kind in ("listen", "initial-advertise")
            ]
            command += [f"--initial-cluster={cluster}"]
            stack.enter_context(started(command, stderr=subprocess.DEVNULL))
        self.control = [Path(program).with_name("etcdctl"), f"--endpoints={','.join(urls[:3])}"]
        self.sock = stack.enter_context(
            socket.create_connection(("127.0.0.1", ports[self.leader()]))
        )
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + self.frame(self.SETTINGS, 0, 0, b"")
            + self.frame(self.WINDOW_UPDATE, 0, 0, struct.pack(">I", 2**30))
        )
        self.last_stream, self.unread = -1, b""

    def statuses(self):
        command = [*self.control, "endpoint", "status", "--write-out=json"]
        done = subprocess.run(command, capture_output=True, timeout=30)
        return [one["Status"] for one in json.loads(done.stdout)] if not done.returncode else []

    def leader(self):
        for _ in range(100):
            for n, status in enumerate(self.statuses()):
                if status.get("leader") == status["header"]["member_id"]:
                    return n
            time.sleep(0.2)
        raise TimeoutError("etcd has elected no leader")

    @staticmethod
    def frame(kind, flags, stream, payload):
        return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload

    def request(self, number):
        headers = {":method": "POST", ":scheme": "http", ":path": "/etcdserverpb.KV/Put"}
        headers |= {":authority": "etcd", "content-type": "application/grpc", "te": "trailers"}
        # The first request puts its headers in HPACK's table, and the others refer to them there.
        block = bytes(0x80 | 62 + n for n in reversed(range(len(headers))))
        if self.last_stream < 0:
            block = "".join(f"@{len(k):c}{k}{len(v):c}{v}" for k, v in headers.items()).encode()
        key, value = pair(number)
        message = f"\x0a{len(key):c}{key}\x12{len(value):c}{value}".encode()
        self.last_stream = stream = self.last_stream + 2
        body = struct.pack(">BI", 0, len(message)) + message
        head = self.frame(self.HEADERS, self.END_HEADERS, stream, block)
        return head + self.frame(self.DATA, self.END_STREAM, stream, body)

    def answers(self):
        """Read once, and return how many puts that completes. Only a success has a DATA frame."""
        data, start, count = self.unread + self.sock.recv(2**16), 0, 0
        while len(data) >= start + 9:
            head, flags = struct.unpack_from(">IB", data, start)
            kind, end = head & 0xFF, start + 9 + (head >> 8)
            if end > len(data):
                break
            count += kind == self.DATA
            if kind in (self.SETTINGS, self.PING) and not flags:
                echo = data[start + 9 : end] if kind == self.PING else b""
                self.sock.sendall(self.frame(kind, self.ACK, 0, echo))
            start = end
        self.unread = data[start:]
        return count

    def seconds_each(self, clients, count):
        requests, sent, done = [*map(self.request, range(count))], 0, 0
        self.sock.settimeout(30)
        began = time.monotonic()
        while done < count:
            if more := requests[sent : done + clients]:
                self.sock.sendall(b"".join(more))
                sent += len(more)
            done += self.answers()
        return (time.monotonic() - began) / count

    def check(self):
        """Every request that was counted has been stored."""
        revision = max(status["header"]["revision"] for status in self.statuses())
        assert revision == 1 + (self.last_stream + 1) // 2


class Gateway:
    def __init__(self, stack, etcd):
        connection = http.client.HTTPConnection(*etcd.sock.getpeername(), timeout=30)
        self.connection = stack.enter_context(contextlib.closing(connection))

    def seconds_each(self, clients, count):
        assert clients == 1
        began = time.monotonic()
        for number in range(count):
            key, value = (base64.b64encode(text.encode()).decode() for text in pair(number))
            body = json.dumps({"key": key, "value": value}).encode()
            self.connection.request("POST", "/v3/kv/put", body)
            assert "revision" in json.load(self.connection.getresponse())["header"]
        return (time.monotonic() - began) / count


def medians(contenders, clients, count):
    rounds = [[one.seconds_each(clients, count) for one in contenders] for _ in range(ROUNDS)]
    return [*map(statistics.median, zip(*rounds, strict=True))]


def beside_etcd(folder):
    if (program := os.environ.get("ETCD") or shutil.which("etcd")) is None:
        sys.exit("etcd is not on the PATH; conda-forge has it")
    with contextlib.ExitStack() as stack:
        both = Replicas(stack, folder, SMALL), Etcd(stack, folder, program)
        ours, theirs = (1 / seconds for seconds in medians(both, 100, 4000))
        yield "100 clients, a second", f"{ours:,.0f}", f"{theirs:,.0f}", ours / theirs, ">= 2"
        both[1].check()
        ours, *others = (1e3 * one for one in medians([*both, Gateway(stack, both[1])], 1, 200))
        for client, theirs in zip(["gRPC", "HTTP"], others, strict=True):
            yield f"One client, ms; etcd by {client}", ours, theirs, ours / theirs, "<= 1"


def by_size(folder):
    with contextlib.ExitStack() as stack:
        both = Replicas(stack, folder, LARGE), Replicas(stack, folder, SMALL)
        large, small = medians(both, 1, 200)
        yield "One client, µs", f"{1e6 * large:.0f}", f"{1e6 * small:.0f}", large / small, "<= 1.2"
        # A mean, since a median would leave out the snapshot.
        rounds = [[one.seconds_each(100, LONG_RUN // 10) for one in both] for _ in range(10)]
        large, small = map(statistics.mean, zip(*rounds, strict=True))
        yield "100 clients, µs", f"{1e6 * large:.1f}", f"{1e6 * small:.1f}", large / small, "<= 1.2"


def faults(folder):
    with contextlib.ExitStack() as stack:
        replicas = Replicas(stack, folder, SMALL)
        # A member that restarts is the youngest, so this kills rank 0, and then the last rank.
        delays = [1e3 * replicas.seconds_after_kill(n % 3) for n in range(KILLS)]
        delays += [1e3 * replicas.seconds_after_kill(2) for _ in range(3)]
        found = f"{statistics.median(delays):.0f} ms, at worst {max(delays):.0f} ms"
        yield "From SIGKILL to the next acknowledgement", found, "100 ms"
        yield "Idle CPU of the busiest member", f"{replicas.idle_share():.3%}", "0.5%"


TABLES = {
    "etcd": (beside_etcd, ["", "replica", "etcd", "ratio", "target"]),
    "size": (by_size, ["Entries in the state", f"{LARGE:,}", f"{SMALL:,}", "ratio", "target"]),
    "faults": (faults, ["", "measured", "target"]),
}


def main(names):
    from .comparison import print_table

    print(f"Three members, on {os.cpu_count()} cores:\n")
    for measure, header in map(TABLES.get, names or TABLES):
        with tempfile.TemporaryDirectory() as folder:
            rows = list(measure(Path(folder)))
        print_table(header, [[f"{x:.2f}" if type(x) is float else x for x in row] for row in rows])


if __name__ == "__main__":
    main(sys.argv[1:]) if TABLES.keys() >= {*sys.argv[1:]} else trio.run(member, *sys.argv[1:])
