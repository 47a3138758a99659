"""Score an FAQ edit in llama.cpp: edit.faq_gguf EDITED FAQ LLAMA_CPP [TYPE ...]

LLAMA_CPP holds convert_hf_to_gguf.py. llama-quantize and llama-server are on the PATH.
Prints one JSON object.
"""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from urllib.request import Request, urlopen

from edit.faq_score import NEW_TOKENS, Row, chat, is_right, times

TYPES = ("Q4_K_M", "Q4_0")
RIGHT, LEAKING = ("question", "lightly_reworded"), ("other", "plainly_untaught")
LEAK_TOKENS = 24  # beyond nearly every taught value


@contextmanager
def served(model: Path) -> Iterator[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = ["--model", model, "--port", str(port), "-c", "256", "-np", "1", "-t", "1"]
    with subprocess.Popen(
        ["llama-server", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1/chat/completions"
        finally:
            server.terminate()


def reply(url: str, question: str, tokens: int) -> tuple[str, bool]:
    body = json.dumps({"messages": chat(question), "temperature": 0, "max_tokens": tokens})
    with urlopen(Request(url, body.encode(), {"Content-Type": "application/json"})) as response:
        choice = json.load(response)["choices"][0]
    return choice["message"]["content"], choice["finish_reason"] == "stop"


def judged(url: str, rows: list[Row], kind: str) -> Iterator[Row]:
    """Any taught value counts as a leak, even if the unedited model would give it too."""
    for row in rows:
        text, ended = reply(url, row[kind], NEW_TOKENS if kind in RIGHT else LEAK_TOKENS)
        leaks = any(times(r["value"], text) and r["value"] not in row[kind] for r in rows)
        counts = is_right(row, row[kind], text, ended) if kind in RIGHT else leaks
        yield {"kind": kind, "asked": row[kind], "reply": text, "counts": counts}


def main(edited: str, faq: str, llama_cpp: str, *types: str) -> None:
    rows = list(map(json.loads, Path(faq).read_text().splitlines()))
    scores, log = {}, []
    with TemporaryDirectory() as scratch:
        whole, small = Path(scratch) / "f16.gguf", Path(scratch) / "small.gguf"
        convert = [sys.executable, Path(llama_cpp) / "convert_hf_to_gguf.py", edited]
        subprocess.run([*convert, "--outtype", "f16", "--outfile", whole], stdout=2, check=True)
        for name in types or TYPES:
            subprocess.run(["llama-quantize", whole, small, name, "1"], stdout=2, check=True)
            with served(small) as url:
                for kind in (*RIGHT, *LEAKING):
                    found = list(judged(url, rows, kind))
                    scores[f"{name} {kind}"] = fmean(row["counts"] for row in found)
                    log += [{"type": name} | row for row in found]
    print(json.dumps({"scores": scores, "replies": log}))


if __name__ == "__main__":
    main(*sys.argv[1:])
