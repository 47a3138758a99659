"""Time tllm's loop and the transformers Trainer on one job: align.sft_speed MODEL ROWS.jsonl

Both make one pass over the same tokens, in batches of 8 with fused AdamW, and neither's loading or
saving is timed. The Trainer gets its best settings here: no dropout, and length-grouped batches.
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from tllm.ops.align import RunOptions, TrainSettings, sft
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.samples import read_samples
from tllm.ops.core.text.tokens import Encoder


def trainer_seconds(model: str, examples: list[Example], scratch: str) -> float:
    net = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    for module in net.modules():
        if hasattr(module, "p"):
            module.p = 0.0
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [
        {
            "input_ids": e.tokens,
            "labels": [t if i in e.scored else -100 for i, t in enumerate(e.tokens)],
        }
        for e in examples
    ]
    arguments = transformers.TrainingArguments(
        scratch,
        num_train_epochs=1,
        per_device_train_batch_size=8,
        learning_rate=1e-4,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Trainer(net, arguments, data_collator=collator, train_dataset=rows)
    with redirect_stdout(sys.stderr):
        return float(trainer.train().metrics["train_runtime"])


def main(model: str, rows: Path) -> None:
    encoder = Encoder(transformers.AutoTokenizer.from_pretrained(model))
    words = Formatter(encoder, 1024, chat=None, window=256)
    examples = words.examples(read_samples(rows), closed=True)
    with TemporaryDirectory() as scratch:
        training, options = TrainSettings(epochs=1, lr=1e-4), RunOptions(device="cpu")
        ours = sft(rows, Path(scratch, "out"), model=model, training=training, options=options)
        seconds = {
            "tllm": ours.details["stages"]["train"]["seconds"],
            "trainer": trainer_seconds(model, examples, scratch),
        }
    tokens = sum(len(example.tokens) for example in examples)
    rates = {f"{name}_tokens_per_second": round(tokens / s, 1) for name, s in seconds.items()}
    print(json.dumps({"model": model, "rows": len(examples), "tokens": tokens, **rates}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
