"""The estimate for a GPU, on a scale model of Llama-3-8B: memory.scale_model

Widths, the vocabulary and the tokens of a pass are an eighth of the real ones, and the depth is
the same. Weights, optimiser state, activations and logits are then each 1/64 of the real ones.
It runs on the tests' pretend accelerator, which computes in bfloat16 and counts tensors' bytes.
"""

import gc
import os
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from pretend_accelerator import plugged_in
from support import make_tokenizer, tllm, write_rows
from tables import markdown
from tllm.ops.core.lifecycle.memory import LIBRARIES

SHAPE = {"hidden_size": 512, "intermediate_size": 1792, "vocab_size": 16032}
SHAPE |= {"num_hidden_layers": 32, "num_attention_heads": 4, "num_key_value_heads": 1}
_TRAIN = "--data {rows} --micro-batch-tokens 128 --out {out}"
_SFT = f"align sft {_TRAIN} --steps 2 --batch-size 4"
_MIB = 2**20
# The command, and the device's memory in GiB at full scale.
RUNS = {
    "align sft": (_SFT, 192),
    "align sft --adapter": (f"{_SFT} --adapter", 80),
    "align sft --adapter --gradient-checkpointing": (
        f"{_SFT} --adapter --gradient-checkpointing",
        80,
    ),
    "align sft --adapter --base-dtype nf4": (f"{_SFT} --adapter --base-dtype nf4", 20),
    "generate": ("generate --prompts {prompts} --max-new-tokens 4", 80),
}


def main(folder: Path) -> None:
    os.environ["TLLM_STATE"] = str(folder / "state")
    torch.compiler.set_stance("force_eager")  # bitsandbytes would try to compile for the device
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE, bos_token_id=0, eos_token_id=1)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "model")
    make_tokenizer().save_pretrained(folder / "model")
    chance = random.Random(0)
    texts = ["".join(chance.choices("0123456789", k=31)) for _ in range(8)]  # a token a digit
    places = {
        "rows": write_rows(folder / "rows.jsonl", [{"text": text} for text in texts[:4]]),
        "prompts": write_rows(folder / "prompts.jsonl", [{"prompt": text} for text in texts]),
    }
    rows = []
    for number, (name, (command, memory)) in enumerate(RUNS.items()):
        arguments = command.format(**places, out=folder / str(number)).split()
        arguments += ["--model", folder / "model", "--quiet"]
        gc.collect()
        with plugged_in(memory=memory * 2**30 // 64):
            plan = tllm(*arguments, "--dry-run").result["details"]
            torch.accelerator.reset_peak_memory_stats(0)
            ran = tllm(*arguments)
            assert ran.status == 0, ran.stderr
            peak = torch.accelerator.max_memory_allocated(0)
        estimate = plan["estimate"]["peak_memory_bytes"] - LIBRARIES
        rows.append(
            {
                "Command": f"`{name}`",
                "Estimate, MiB": f"{estimate / _MIB:.0f}",
                "Peak, MiB": f"{peak / _MIB:.0f}",
                "Ratio": f"{estimate / peak:.2f}",
                "Peak times 64, GiB": f"{64 * peak / 2**30:.1f}",
            }
        )
    print(markdown(rows))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
