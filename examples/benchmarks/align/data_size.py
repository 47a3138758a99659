"""Time and memory of `align sft --dry-run` on large files: align.data_size DATA

The corpus repeats WikiText, and the rows repeat BANKING77's questions with a number in each.
"""

import json
import os
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import read, wikitext
from tables import markdown


def write_corpus(data: Path, file: Path, megabytes: int) -> None:
    text = wikitext(data).encode()
    with file.open("wb") as corpus:
        while corpus.tell() < megabytes * 10**6:
            corpus.write(text)


def write_rows(data: Path, file: Path, count: int) -> None:
    rows = read(data / "banking77/train.jsonl")
    with file.open("w") as lines:
        for number, row in enumerate(islice(cycle(rows), count)):
            exchange = {"prompt": f"{number}: {row['text']}", "response": f"See {row['label']}."}
            lines.write(json.dumps(exchange) + "\n")


def write_table(file: Path, columns: int) -> None:
    cells = [["model", *(f"type {n}" for n in range(columns))]]
    cells += [[name, *(str((n + at) % 7) for n in range(columns))] for at, name in enumerate("abc")]
    file.write_text("".join(",".join(row) + "\n" for row in cells))


def measured(name: str, *arguments: object) -> dict[str, str]:
    command = [sys.executable, "-m", "tllm.cli", *map(str, arguments), "--dry-run", "--quiet"]
    started, process = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed.")
    seconds, memory = time.perf_counter() - started, usage.ru_maxrss / 2**20
    return {"Input": name, "Seconds": f"{seconds:.0f}", "GiB": f"{memory:.2f}"}


def main(data: Path) -> None:
    found = []
    with TemporaryDirectory() as scratch:
        file, sft = Path(scratch, "data"), ["align", "sft", "--out", Path(scratch, "out"), "--data"]
        for megabytes in (20, 200):
            write_corpus(data, file, megabytes)
            found.append(measured(f"{megabytes} MB of text", *sft, file))
        for count in (10**5, 10**6):
            write_rows(data, file, count)
            found.append(measured(f"{count:,} chat rows", *sft, file))
        for columns in (10**4, 10**5):
            write_table(file, columns)
            found.append(measured(f"{columns:,} columns", "simulate-market", "--scores", file))
    print(markdown(found), end="")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
