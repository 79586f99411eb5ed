"""Every message of version 3, with its bytes. Changing a line here needs a new version."""

import json

import attrs

from trio_collective import (
    Abandoned,
    ConnectTimeout,
    Deadlock,
    DecodeError,
    Desync,
    HandshakeError,
    LengthMismatch,
    PeerClosed,
    PeerFailed,
    PeerLost,
    Tag,
    TransportError,
)
from trio_collective._core.wire import control, hello
from trio_collective._core.wire.process import ProcessInfo

BARE = Tag("barrier", 0, 1)
_BARE = b'{"type":"Tag","kind":"barrier","group":0,"sequence":1}'
FULL = Tag("all_reduce", "tp", 41, (2, 0), 1, "MAX", "int64", (3,), "é", "side")
_FULL = (
    b'{"type":"Tag","kind":"all_reduce","group":"tp","sequence":41,"members":[2,0],"root":1,'
    b'"op":"MAX","dtype":"int64","shape":[3],"label":"\\u00e9","lane":"side"}'
)

CAUSES = {
    "PeerClosed": (PeerClosed(1), b'{"type":"PeerClosed","rank":1}'),
    "PeerClosed in a call": (
        PeerClosed(1, FULL),
        b'{"type":"PeerClosed","rank":1,"call":%s}' % _FULL,
    ),
    "PeerFailed": (
        PeerFailed(1, None, "ValueError", "no", "line 1\nline 2\n"),
        b'{"type":"PeerFailed","rank":1,"type_name":"ValueError","message":"no",'
        b'"traceback":"line 1\\nline 2\\n"}',
    ),
    "PeerLost": (PeerLost(1), b'{"type":"PeerLost","rank":1}'),
    "Desync": (
        Desync(1, FULL, BARE, 2, {1: (BARE,), 2: ()}),
        b'{"type":"Desync","rank":1,"expected":%s,"received":%s,"observer":2,'
        b'"recent":[[1,[%s]],[2,[]]]}' % (_FULL, _BARE, _BARE),
    ),
    "Deadlock": (
        Deadlock(1, BARE, FULL, 0, {}, (0, 1), (BARE, FULL)),
        b'{"type":"Deadlock","rank":1,"expected":%s,"received":%s,"observer":0,"recent":[],'
        b'"cycle":[0,1],"calls":[%s,%s]}' % (_BARE, _FULL, _BARE, _FULL),
    ),
    "LengthMismatch": (
        LengthMismatch(1, 3, 4, 2, FULL),
        b'{"type":"LengthMismatch","rank":1,"expected":3,"found":4,"observer":2,"call":%s}' % _FULL,
    ),
    "Abandoned": (
        Abandoned(1, BARE, (2, 4), {2: "it has finished"}),
        b'{"type":"Abandoned","rank":1,"call":%s,"waiting_for":[2,4],'
        b'"activity":[[2,"it has finished"]]}' % _BARE,
    ),
    "DecodeError": (
        DecodeError(1, "why", 2),
        b'{"type":"DecodeError","rank":1,"reason":"why","observer":2}',
    ),
    "ConnectTimeout": (
        ConnectTimeout((3,), ("refused",)),
        b'{"type":"ConnectTimeout","missing":[3],"details":["refused"]}',
    ),
    "HandshakeError": (HandshakeError("why"), b'{"type":"HandshakeError","reason":"why"}'),
    "TransportError": (
        TransportError("why", 1),
        b'{"type":"TransportError","reason":"why","rank":1}',
    ),
}


def parsed_cause(name):
    return json.loads(CAUSES[name][1])


NOTICES = {
    f"Failure of {name}": (control.Failure((cause,)), b'{"type":"Failure","causes":[%s]}' % body)
    for name, (cause, body) in CAUSES.items()
}

CONTROL = NOTICES | {
    "Ready": (control.Ready(), b'{"type":"Ready"}'),
    "Credit": (control.Credit(b"", 300), b'{"type":"Credit","route":"","consumed":300}'),
    "WantCredit": (
        control.WantCredit("Mé".encode()),
        b'{"type":"WantCredit","route":"M\\u00e9"}',
    ),
    "GiveUp": (control.GiveUp(), b'{"type":"GiveUp"}'),
    "Stop": (control.Stop(), b'{"type":"Stop"}'),
    "Inquiry": (
        control.Inquiry(b"Lside", "tp", 2),
        b'{"type":"Inquiry","route":"Lside","group":"tp","serial":2}',
    ),
    "Status": (
        control.Status(b"", 1, 40, (FULL,), (BARE,)),
        b'{"type":"Status","route":"","serial":1,"entered":40,"waiting_in":[%s],"recent":[%s]}'
        % (_FULL, _BARE),
    ),
    "Probe": (
        control.Probe(b"", 2, 1, 0, True, 300),
        b'{"type":"Probe","route":"","origin":2,"serial":1,"lowest":0,"for_credit":true,'
        b'"count":300}',
    ),
    "Probe that collects": (
        control.Probe(b"", 0, 1, 0, False, 0, ((0, BARE), (1, BARE))),
        b'{"type":"Probe","route":"","origin":0,"serial":1,"lowest":0,"for_credit":false,'
        b'"count":0,"path":[[0,%s],[1,%s]]}' % (_BARE, _BARE),
    ),
    "CycleFound": (control.CycleFound(b"Lside"), b'{"type":"CycleFound","route":"Lside"}'),
    "Failure left to its finder": (
        control.Failure((), (), 3),
        b'{"type":"Failure","causes":[],"finder":3}',
    ),
    "Failure in a body": (
        control.Failure((PeerLost(1),), formed=True),
        b'{"type":"Failure","causes":[{"type":"PeerLost","rank":1}],"formed":true}',
    ),
    "Finished": (control.Finished(), b'{"type":"Finished"}'),
    "Ping": (control.Ping(), b'{"type":"Ping"}'),
    "Pong": (control.Pong(), b'{"type":"Pong"}'),
    "Departure": (control.Departure(), b'{"type":"Departure"}'),
    "Goodbye": (control.Goodbye(), b'{"type":"Goodbye"}'),
    "Failure passed on": (
        control.Failure((PeerLost(1), PeerLost(2)), (BARE,), 3),
        b'{"type":"Failure","causes":[{"type":"PeerLost","rank":1},{"type":"PeerLost","rank":2}],'
        b'"recent":[%s],"finder":3}' % _BARE,
    ),
}

_WHO = hello.Hello(1, 4, "", "node1", 4242, 2**26, 2**32)
_HELLO = (
    b'{"type":"Hello","rank":1,"size":4,"attempt":"","host":"node1","pid":4242,'
    b'"window":67108864,"max_payload":4294967296}'
)

HANDSHAKE = NOTICES | {
    "Hello": (_WHO, _HELLO),
    "Hello of a real process": (
        attrs.evolve(_WHO, features=("shared-memory",), process=ProcessInfo("ab12", "f0", 1500)),
        _HELLO[:-1] + b',"features":["shared-memory"],'
        b'"process":{"type":"ProcessInfo","token":"ab12","cores":"f0","quota":1500}}',
    ),
    "Register": (
        hello.Register(_WHO, "mesh", "job", "NATIVE", ("::1", 29401)),
        b'{"type":"Register","hello":%s,"name":"mesh","job":"job","wire":"NATIVE",'
        b'"address":["::1",29401]}' % _HELLO,
    ),
    "Redirect": (hello.Redirect(("h", 7)), b'{"type":"Redirect","address":["h",7]}'),
    "TryLater": (hello.TryLater("why"), b'{"type":"TryLater","reason":"why"}'),
    "RollCall": (hello.RollCall(), b'{"type":"RollCall"}'),
    "Table": (
        hello.Table(_WHO, (("127.0.0.1", 1), ("node2", 65535))),
        b'{"type":"Table","hello":%s,"addresses":[["127.0.0.1",1],["node2",65535]]}' % _HELLO,
    ),
}

SIGNATURES = {
    b'["barrier",0,[0],null,null,null,null,null]': Tag("barrier", 0, 1, (0,)),
    b'["broadcast",-7,[1,0],1,null,null,null,5]': Tag("broadcast", -7, 1, (1, 0), 1, label=5),
    b'["all_reduce","tp",[[0,4096,1]],null,"SUM","float64",[],"\\u00e9\\n\\"\\u007f"]': Tag(
        "all_reduce", "tp", 1, tuple(range(4096)), None, "SUM", "float64", (), 'é\n"\x7f'
    ),
    b'["ticks","\\ud83d\\ude00",[9,[6,3,-2],[3,3,2],8],null,"MIN","numpy.uint8",[2,0],null]': Tag(
        "ticks", "\U0001f600", 1, (9, 6, 4, 2, 3, 5, 7, 8), None, "MIN", "numpy.uint8", (2, 0)
    ),
}
