"""Train small models from scratch, and steal one: ownership.population DATA KIND FOLDER

KIND is causal (WikiText-2), text (BANKING77) or image (Fashion-MNIST). Every run has its own seed,
and all share their data. A thief has other data of the same kind.
"""

import copy
import gzip
import json
import sys
from abc import ABC, abstractmethod
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from torch.nn.functional import cross_entropy

from inputs import read, wikitext
from tllm.ops.core.models.compression import prune_weights, round_weights

KNOWN, UNKNOWN = 24, 40
WIDTHS = (48, 32, 64)
FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def tokenizer_for(texts: list[str]) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    letters = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=512, special_tokens=["</s>"], initial_alphabet=letters)
    tokenizer.train_from_iterator(texts, trainer)
    special = dict.fromkeys(("eos_token", "pad_token"), "</s>")
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=32, **special)


class Task(ABC):
    inputs: Tensor
    labels: Tensor
    batch: int
    steps = 240
    tokenizer: Any

    @abstractmethod
    def new(self, width: int) -> Any: ...

    def logits(self, net: Any, inputs: Tensor) -> Tensor:
        return net(inputs).logits.flatten(0, -2)

    def save(self, net: Any, folder: Path) -> None:
        for part in (net, self.tokenizer):
            part.save_pretrained(folder)


class Causal(Task):
    steps = 800

    def __init__(self, data: Path) -> None:
        self.tokenizer = tokenizer_for([text := wikitext(data, "valid")])
        rows = torch.tensor(self.tokenizer(text, verbose=False).input_ids).unfold(0, 25, 24)
        self.inputs, self.labels, self.batch = rows[:, :-1], rows[:, 1:], 16

    def new(self, width: int) -> Any:
        sizes = {"vocab_size": 512, "n_positions": 32, "n_embd": width, "n_layer": 2, "n_head": 2}
        rest = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id"), 0)
        config = hf.GPT2Config(**sizes, **rest, eos_token_id=0, activation_function="gelu")
        return hf.GPT2LMHeadModel(config)


class Text(Task):
    def __init__(self, data: Path) -> None:
        rows = read(data / "banking77/train.jsonl")
        self.names, texts = sorted({row["label"] for row in rows}), [row["text"] for row in rows]
        self.tokenizer, self.batch = tokenizer_for(texts), 32
        encoded = self.tokenizer(texts, padding=True, truncation=True, max_length=20)
        self.inputs = torch.tensor(encoded.input_ids)
        self.labels = torch.tensor([self.names.index(row["label"]) for row in rows])

    def new(self, width: int) -> Any:
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2}
        named = {"id2label": dict(enumerate(self.names)), "pad_token_id": 0, "vocab_size": 512}
        config = hf.LlamaConfig(num_hidden_layers=1, **sizes, **named)
        return hf.LlamaForSequenceClassification(config)


class Image(Task):
    def __init__(self, data: Path) -> None:
        pixels, labels = (
            torch.tensor(
                np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=skip)
            )
            for name, skip in (
                ("train-images-idx3-ubyte.gz", 16),
                ("train-labels-idx1-ubyte.gz", 8),
            )
        )
        self.inputs, self.labels, self.batch = pixels.view(-1, 1, 28, 28) / 255, labels.long(), 32

    def new(self, width: int) -> Any:
        sizes = {
            "embedding_size": width // 3,
            "hidden_sizes": [width // 3, width],
            "depths": [1, 1],
        }
        config = hf.ResNetConfig(num_channels=1, layer_type="basic", num_labels=10, **sizes)
        return hf.ResNetForImageClassification(config)

    def save(self, net: Any, folder: Path) -> None:
        net.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text('{"size": 28, "do_normalize": false}')


TASKS = {"causal": Causal, "text": Text, "image": Image}


def train(
    task: Task,
    net: Any,
    steps: int,
    *,
    lr: float = 5e-3,
    thief: bool = False,
    teacher: Any = None,
    snapshots: Path | None = None,
) -> Any:
    """Owners draw from the even rows, and thieves from the odd ones."""
    optimiser = torch.optim.AdamW(net.train().parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.1, steps)
    for step in range(1, steps + 1):
        rows = 2 * torch.randint(len(task.inputs) // 2, (task.batch,)) + thief
        targets = task.labels[rows].flatten()
        if teacher:
            targets = task.logits(teacher, task.inputs[rows]).detach().softmax(1)
        optimiser.zero_grad()
        cross_entropy(task.logits(net, task.inputs[rows]), targets).backward()
        optimiser.step()
        schedule.step()
        if snapshots and step in {steps * 2 // 5, steps * 3 // 5, steps * 4 // 5}:
            task.save(net, snapshots / f"checkpoint-{step}")
    return net.eval()


def main(data: Path, kind: str, folder: Path) -> None:
    hf.logging.disable_progress_bar()
    task = TASKS[kind](data)
    names = [f"known/{n:02}" for n in range(KNOWN)] + [f"unknown/{n:02}" for n in range(UNKNOWN)]
    for seed, (name, width) in enumerate(zip([*names, "protected"], cycle(WIDTHS))):
        torch.manual_seed(seed)
        kept = None if name.startswith("unknown") else folder / name
        net = task.new(WIDTHS[0] if name == "protected" else width)
        task.save(train(task, net, task.steps, snapshots=kept), folder / name)
    for n in range(6):
        tuned = train(task, copy.deepcopy(net), 10 * 2**n, lr=1e-3 * (1 + n // 2), thief=True)
        student = train(
            task, task.new(WIDTHS[n % 3]), 2 * task.steps, thief=True, teacher=net.eval()
        )
        prune_weights(pruned := copy.deepcopy(net), 0.1 * (n + 2))
        round_weights(rounded := copy.deepcopy(net), 8 - n)
        copies = {"tuned": tuned, "distilled": student, "pruned": pruned, "rounded": rounded}
        for how, stolen in copies.items():
            task.save(stolen, folder / f"copies/{how}-{n}")
    right = task.logits(net, task.inputs[1:2000:2]).argmax(1) == task.labels[1:2000:2].flatten()
    print(json.dumps({"protected_accuracy": float(right.float().mean())}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
