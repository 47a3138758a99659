"""An FAQ edit, scored twice: edit.faq_run DATA results/faq-MODEL-ROWS[-grow].json

With llama.cpp's source folder for DATA, results/gguf-MODEL-ROWS.json is scored in llama.cpp.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import read

HERE = Path(__file__).parent


def run(*arguments: object, stdin: str = "") -> dict:
    command = [sys.executable, *map(str, arguments)]
    ran = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(ran.stdout)


def main(data: Path, target: Path) -> None:
    kind, size, count, *flags = target.stem.split("-")
    model, faq = f"HuggingFaceTB/SmolLM2-{size}-Instruct", HERE / f"faqs/test-{count}.jsonl"
    rows = read(faq)
    facts = json.dumps([{key: row[key] for key in ("question", "answer")} for row in rows])
    with TemporaryDirectory() as scratch:
        out = Path(scratch) / "out"
        edit = ["edit", "--model", model, "--facts", "-", "--out", out, "--require", "efficacy>=0"]
        result = run("-m", "tllm.cli", *edit, *(f"--{flag}" for flag in flags), stdin=facts)
        scorer = ["edit.faq_gguf"] if kind == "gguf" else ["edit.faq_score", model]
        scored = run("-m", *scorer, out, faq, data)
    details = {key: result["details"][key] for key in ("statistics", "peak_memory_bytes", "stages")}
    record = {"run": target.stem, "tllm": result["metrics"], "seconds": result["seconds"]}
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(json.dumps(record | details | scored, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
