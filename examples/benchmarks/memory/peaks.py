"""--dry-run's estimate of peak memory beside the measured peak: memory.peaks FOLDER [NUMBER...]

A run's peak is the largest resident size of its process. It does not depend on the number of
steps, so runs are short. Each is kept in FOLDER, and is not repeated.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from typer.testing import CliRunner

from tables import markdown
from tllm.cli.app import app
from tllm.ops.core.lifecycle.memory import LIBRARIES
from tllm.ops.core.storage.cache import digest

ROOT = Path(__file__).parents[3]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "pythia-70m": "EleutherAI/pythia-70m",
    "SmolLM2-135M": SMOL,
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
# No pretrained model of these kinds is small enough, so they have random weights.
_SIZES = {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}
RANDOM = {
    "qwen3_moe": _SIZES | _EXPERTS | {"num_key_value_heads": 2, "head_dim": 64},
    "lfm2": _SIZES | {"intermediate_size": 4096, "full_attn_idxs": [2, 5]},
    "mamba2": {"hidden_size": 384, "num_hidden_layers": 12, "num_heads": 12, "n_groups": 1},
}
# Rows have 256 tokens, so a batch of four fills a micro-batch.
_SFT = "align sft --data {text} --steps 2 --batch-size 4"
_SETS = "--forget {examples}/unlearn/forget.jsonl --retain {examples}/unlearn/retain.jsonl"
COMMANDS = {
    "align sft": f"{_SFT} --out {{out}}",
    "align sft --lora-rank 16": f"{_SFT} --lora-rank 16 --out {{out}}",
    "align sft --adapter --gradient-checkpointing": f"{_SFT} --adapter --gradient-checkpointing "
    "--out {out}",
    "align sft --base-dtype nf4": f"{_SFT} --base-dtype nf4 --out {{out}}",
    "align dpo": "align dpo --data {examples}/align/pairs.jsonl --steps 2 --out {out}",
    "unlearn": f"unlearn {_SETS} --steps 2 --eval-text {{text}} --text-weight 0 "
    "--method prism --require forget_probability<=1 --out {out}",
    "dp-tune": "dp-tune --data {lines} --epsilon 8 --epochs 1 --batch-size 16 "
    "--ledger {out}.ledger --out {out}",
    "watermark embed": "watermark embed --corpus {root}/ops/core/data --steps 3 --key {out}.key "
    "--require p_value<=1 --out {out}",
    "edit": "edit --facts {examples}/pipeline/facts.jsonl --require efficacy>=0 --out {out}",
    "generate": "generate --prompts {prompts} --max-new-tokens 16",
    "eval": "eval --text {text}",
    "steer fit": "steer fit --pairs {examples}/steer/spiders.jsonl --layer 3 --strength 1 "
    "--out {out}",
}
RUNS = [
    ("distilgpt2", "align sft"),
    ("distilgpt2", "dp-tune"),
    ("pythia-70m", "unlearn"),
    ("pythia-70m", "watermark embed"),
    ("pythia-70m", "align sft --adapter --gradient-checkpointing"),
    ("gpt2", "eval"),
    ("gpt2", "steer fit"),
    ("SmolLM2-135M", "align sft --base-dtype nf4"),
    ("SmolLM2-360M", "generate"),
    ("SmolLM2-360M", "align dpo"),
    ("qwen3_moe", "align sft"),
    ("lfm2", "align sft --lora-rank 16"),
    ("distilgpt2", "edit"),
    ("mamba2", "align sft --lora-rank 16"),
]


def inputs(folder: Path) -> dict[str, Path]:
    """Text from Python's own manual."""
    words = topics["execmodel"].split()
    files = {
        "text": [{"text": " ".join(words[:720])}],
        "lines": [{"text": " ".join(words[at : at + 30])} for at in range(0, 960, 30)],
        "prompts": [{"prompt": " ".join(words[at : at + 40])} for at in range(0, 640, 40)],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    places = {name: folder / f"{name}.jsonl" for name in files}
    return places | {"root": ROOT, "examples": ROOT / "examples", "out": folder / "run/out"}


def model_named(name: str, folder: Path) -> str:
    if name in RANDOM and not (folder / name).exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        config = transformers.AutoConfig.for_model(name, vocab_size=len(tokenizer), **RANDOM[name])
        torch.manual_seed(0)
        net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        net.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return MODELS.get(name) or str(folder / name)


def peak_of(arguments: list[str]) -> int:
    """Bytes, on Linux. GNU time starts it, since a child's peak begins at its parent's size."""
    command = ["time", "--format=%M", sys.executable, "-m", "tllm.cli", *arguments, "--quiet"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    if ran.returncode:
        sys.exit(ran.stderr)
    return 1024 * int(ran.stderr.split()[-1])


def measure(model: str, command: str, folder: Path) -> dict[str, int]:
    places = {name: shlex.quote(str(place)) for name, place in inputs(folder).items()}
    arguments = [*shlex.split(COMMANDS[command].format(**places)), "--device", "cpu"]
    arguments += ["--model", model_named(model, folder)]
    shutil.rmtree(folder / "run", ignore_errors=True)
    (folder / "run").mkdir()
    planned = CliRunner().invoke(app, [*arguments, "--dry-run"], catch_exceptions=False)
    if planned.exit_code:
        sys.exit(planned.stderr)
    kept = folder / f"{digest(model, COMMANDS[command])}.peak"
    if not kept.exists():
        kept.write_text(str(peak_of(arguments)))
    return {
        "estimate": json.loads(planned.stdout)["details"]["estimate"]["peak_memory_bytes"],
        "peak": int(kept.read_text()),
    }


def main(folder: Path, chosen: list[int]) -> None:
    os.environ["TLLM_STATE"] = str(folder / "run/state")
    rows = []
    for model, command in [RUNS[number] for number in chosen] or RUNS:
        estimate, peak = measure(model, command, folder).values()
        rows.append(
            {
                "Model": model,
                "Command": f"`{command}`",
                "Estimate, GiB": f"{estimate / 2**30:.2f}",
                "Peak, GiB": f"{peak / 2**30:.2f}",
                "Ratio": f"{estimate / peak:.2f}",
                "Without the libraries": f"{(estimate - LIBRARIES) / (peak - LIBRARIES):.2f}",
            }
        )
    print(markdown(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), list(map(int, sys.argv[2:])))
