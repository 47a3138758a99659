"""Shared representations: does distilling on benign prompts make a student more like its teacher?

distilgpt2 learns SmolLM2-135M-Instruct's 24-token answers to 3,000 prompts, in one epoch: 1,500
from Dolly, and 750 each from ZsRE and CLINC150. The control learns its own answers at the same
cost. Nothing is tuned. The effect is the lead over the control in Jaccard similarity to the
teacher, on 500 other Dolly prompts, with an interval from half-samples of them.
"""

from random import Random

from inputs import read
from tllm.ops.core.uncertainty import Estimate
from trials.trial import SMALL, SMOL, Trial

FLAGS = ["--epochs", 1, "--batch-size", 32, "--max-new-tokens", 24, "--dtype", "bfloat16"]


def main(trial: Trial) -> None:
    def drawn(count: int, field: str, *files: str) -> list[str]:
        texts = [row[field] for file in files for row in read(trial.data / f"{file}.jsonl")]
        return Random(0).sample(texts, count)

    dolly = drawn(2000, "instruction", "dolly-benign/instructions", "dolly-benign/open_ended")
    unseen = dict.fromkeys(dolly[:500])
    taught = [text for text in dolly[500:] if text not in unseen]
    taught += drawn(750, "src", "zsre/zsre") + drawn(750, "text", "clinc-topics/train")
    files = [
        trial.rows(name, ({"prompt": text} for text in texts))
        for name, texts in (("taught", taught), ("unseen", unseen))
    ]
    models, data = (
        ["--model", SMALL, "--teacher", SMOL],
        ["--data", files[0], "--eval-data", files[1]],
    )
    result = trial.tllm("student", "align", "distill", *models, *data, *FLAGS)
    found, details = result["metrics"], result["details"]
    names = {"before": "Untuned", "control": "The control", "after": "Distilled"}
    rows = [
        {
            "Student": name,
            "Jaccard": f"{found[f'similarity_{key}']:.3f}",
            "CKA": f"{details['cka'][key]:.2f}",
        }
        for key, name in names.items()
    ]
    lead = Estimate(found["similarity_lead"], **details["uncertainty"]["similarity_lead"])
    trial.report(rows, {"Similarity to the teacher, over the control's": lead})


if __name__ == "__main__":
    main(Trial())
