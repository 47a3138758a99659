"""fuzzing.py records|frames FOLDER: feed a parser damaged input, with memory capped.

Only the parser's own error may come out. It prints how many inputs were read and refused.
"""

import csv
import gzip
import io
import json
import resource
import socket
import sys
from collections import Counter
from pathlib import Path
from random import Random

import yaml

from tllm.ops.core.errors import TllmError

ROWS = [{"prompt": f"Who is Quill {n}?", "target": 'A "harp" maker, é'} for n in range(4)]
PIECES = [
    b"\0",
    b"\xff",
    b'"',
    b"[" * 200,
    b"{",
    b"\n",
    b",",
    b"*a",
    b"&a ",
    b"\\ud800",
    b"9" * 5000,
]
PIECES += [b"!!python/object ", b"\xff" * 8, b"1e999", b"\r", b"? ", b"<<: ", b"%YAML 9.9\n"]


def cap_memory(room):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + room, used + room))


def damaged(content, chance):
    content = bytearray(content)
    for _ in range(chance.randrange(4)):
        at = chance.randrange(len(content) + 1)
        piece = chance.choice([chance.choice(PIECES), chance.randbytes(1), b"", content[:at]])
        content[at : at + chance.choice([0, 1, len(piece), len(content)])] = piece
    return bytes(content)


def records(folder, chance):
    import pyarrow.parquet

    from tllm.ops.core.data.records import read_records

    writer = csv.DictWriter(table := io.StringIO(), ROWS[0])
    writer.writeheader()
    writer.writerows(ROWS)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), columns := io.BytesIO())
    lines = "\n".join(map(json.dumps, ROWS))
    seeds = [
        ("jsonl", lines.encode()),
        ("jsonl", lines.encode("utf-16")),
        ("jsonl.gz", gzip.compress(lines.encode(), mtime=0)),
        ("json", json.dumps(ROWS).encode()),
        ("csv", table.getvalue().encode()),
        ("yaml", yaml.safe_dump(ROWS).encode()),
        ("parquet", columns.getvalue()),
    ]
    laughs = "".join(f"k{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
    bombs = [
        ("jsonl.gz", gzip.compress(b" " * 2**24) * 256),
        ("yaml", f"k0: &a0 [x]\n{laughs}prompt: *a12\ntarget: x".encode()),
        *((suffix, b"[" * 10**5) for suffix in ("json", "jsonl", "yaml")),
    ]

    def read(suffix, content):
        (path := folder / f"rows.{suffix}").write_bytes(content)
        read_records(path, lambda r: (r.text("prompt"), r.text("target")), ROWS[0])

    read(*seeds[-1])  # Arrow reserves its address space once
    cap_memory(2**30)
    for suffix, content in bombs:
        yield lambda case=(suffix, content): read(*case)
    for suffix, content in seeds * 400:
        case = (chance.choice([suffix, suffix, "txt"]), damaged(content, chance))
        yield lambda case=case: read(*case)


def frames(_, chance):
    from tllm.ops.mpc_infer.network.wire import HEADER, MESSAGE, REFUSAL, WORDS, Channel
    from tllm.ops.mpc_infer.program.messages import Join, StepMessage

    seeds = [
        (WORDS, bytes(24), lambda channel: channel.receive_words(3)),
        (MESSAGE, b'{"tokens": 3, "answers": 1}', lambda channel: channel.receive(StepMessage)),
        (MESSAGE, b'{"version": 1, "session": "%b"}' % (b"a" * 32), lambda c: c.receive(Join)),
        (REFUSAL, b"busy", lambda channel: channel.receive(StepMessage)),
    ]

    def read(content, receive):
        ours, theirs = socket.socketpair()
        with Channel(ours, "peer", 5) as channel:
            with theirs:
                theirs.sendall(content)
            receive(channel)

    cap_memory(2**26)
    for kind, body, receive in seeds * 1000:
        body = damaged(body, chance) if chance.random() < 0.5 else body
        size = chance.choice([len(body), len(body), 2 ** chance.randrange(65) - 1])
        case = (damaged(HEADER.pack(kind, size), chance) + body, receive)
        yield lambda case=case: read(*case)


if __name__ == "__main__":
    outcomes = Counter()
    for attempt in {"records": records, "frames": frames}[sys.argv[1]](
        Path(sys.argv[2]), Random(0)
    ):
        try:
            attempt()
            outcomes["read"] += 1
        except TllmError as error:
            if isinstance(error.__context__, MemoryError):
                raise
            outcomes["refused"] += 1
    json.dump(outcomes, sys.stdout)
