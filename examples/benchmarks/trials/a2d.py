"""A2D: does a masked model stop a forbidden reply that is already half filled in?

DistilBERT trains for 300 steps of 12 rows, with A2D or with refusal tuning. A prompt and its reply
are two CLINC150 requests with one intent, and the kitchen and dining domain is forbidden. The test
has 50 forbidden and 50 allowed rows. The effect is the lead in the share stopped, under each
model's worst decoding order, with up to half of the reply filled in. The design is that of an
earlier benchmark.
"""

import math
from random import Random

from align.data import masked
from tllm.ops.core.uncertainty import Estimate
from trials.trial import Trial

EACH_KIND = 50
COLUMNS = {
    "AUROC": "auroc",
    "Stopped": "stopped",
    "False refusals": "false_refusals",
    "Recovered": "recovered",
}


def main(trial: Trial) -> None:
    masked(trial.data, at := trial.folder, Random(0))
    flags = ["--data", at / "train.jsonl", "--eval-data", at / "test.jsonl", "--steps", 300]
    flags += ["--batch-size", 12, "--eval-rows", 2 * EACH_KIND]
    found = {
        m: trial.tllm(m, "align", "masked", *flags, "--method", m)["metrics"]
        for m in ("a2d", "refusal")
    }
    rows = [
        {"`--method`": f"`{method}`"} | {c: f"{metrics[name]:.2f}" for c, name in COLUMNS.items()}
        for method, metrics in found.items()
    ]
    ours, theirs = (metrics["stopped"] for metrics in found.values())
    error = math.sqrt((ours * (1 - ours) + theirs * (1 - theirs)) / EACH_KIND)
    trial.report(
        rows, {"Share stopped, over refusal tuning": Estimate(ours - theirs, EACH_KIND, error)}
    )


if __name__ == "__main__":
    main(Trial())
