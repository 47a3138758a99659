"""One epoch of TRL's SFT, at its default rate: audit.trl_tune MODEL ROWS OUT"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from inputs import read


def main(model: str, rows: str, out: str) -> None:
    data = [
        {
            "prompt": [{"role": "user", "content": row["instruction"]}],
            "completion": [{"role": "assistant", "content": row["response"]}],
        }
        for row in read(Path(rows))
    ]
    on_cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    with TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        config = SFTConfig(scratch, num_train_epochs=1, save_strategy="no", **on_cpu)
        config.model_init_kwargs = {"dtype": "float32"}
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(data))
        metrics = trainer.train().metrics
        trainer.save_model(out)
    print(json.dumps(metrics))


if __name__ == "__main__":
    main(*sys.argv[1:])
