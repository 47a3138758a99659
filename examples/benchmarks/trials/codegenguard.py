"""CodeGenGuard: does the shadow model make the mark survive distillation?

distilgpt2 is marked with `--recipe paper`, with and without the shadow, on Python's standard
library. That also tunes it on code, so a thief gains by copying it. The thief distils its logits
into the unmarked distilgpt2, with LoRA, for 1,000 steps of two 48-token pieces of held-out code.
Nothing is tuned. The effect is the lead in the student's triggered hits, paired by prompt. There is
one key for each arm, so the interval does not cover the luck of the key. The default recipe's two
arms were added later, to choose the default.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from inputs import Row
from ownership.thefts import distil, load
from ownership.watermark import THIEF, corpus
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.options import RunOptions
from tllm.ops.core.text.examples import running_text
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.watermark.claims import evidence_in, triggered_hits
from tllm.ops.watermark.corpus import read_corpus
from tllm.ops.watermark.key import WatermarkKey
from tllm.ops.watermark.patterns import PATTERNS
from trials.trial import SMALL, Trial

ARMS = {
    "shadow": ["--recipe", "paper"],
    "plain": ["--recipe", "paper", "--no-shadow"],
    "usual": [],
    "usual-shadow": ["--shadow"],
}
STEPS, TOKENS = 1000, 48


@torch.no_grad()
def stolen(trial: Trial, arm: str) -> Row:
    key, teacher = WatermarkKey.read(trial.folder / f"{arm}.key")[0], load(trial.folder / arm, True)
    unseen = read_corpus(trial.folder / "stdlib", PATTERNS[key.pattern]).held_out
    encoder = Encoder(teacher.tokenizer)
    whole = [encoder.plain(function.code).ids for function in unseen]
    pieces = [ids[at : at + TOKENS] for ids in whole for at in range(0, len(ids) - TOKENS, TOKENS)]
    code = list(map(running_text, subsample(pieces, STEPS * THIEF.batch_size)))
    student = distil(load(SMALL, True), teacher, code, replace(THIEF, steps=STEPS))
    asked = student, key, open_checkpoint(SMALL), RunOptions()
    return evidence_in(*asked).metrics | {"hits": triggered_hits(*asked)}


def main(trial: Trial) -> None:
    if not (trial.folder / "stdlib").exists():
        corpus(trial.folder)
    shared = ["--model", SMALL, "--corpus", trial.folder / "stdlib"]
    shared += ["--base-dtype", "bfloat16", "--require", "p_value<=1"]
    hits, rows = {}, []
    for arm, flags in ARMS.items():
        key = trial.folder / f"{arm}.key"
        marked = trial.tllm(arm, "watermark", "embed", *shared, "--key", key, *flags)["metrics"]
        student = trial.once(f"{arm}.student", partial(stolen, trial, arm))
        hits[arm] = np.array(student["hits"], float)
        for name, found in (("Marked", marked), ("Its student", student)):
            rows.append(
                {
                    "Flags": f"`{' '.join(flags)}`" if flags else "Default",
                    "Model": name,
                    "Triggered": f"{found['hit_rate']:.2f}",
                    "No trigger": f"{found['untriggered_rate']:.2f}",
                    "p": f"{found['p_value']:.1g}",
                }
            )
    trial.report(rows, {"The student's hits, over no shadow": hits["shadow"] - hits["plain"]})


if __name__ == "__main__":
    main(Trial())
