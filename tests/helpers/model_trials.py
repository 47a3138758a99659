"""What it takes for a model type to count as working. Every check is against stock transformers."""

import shlex
import shutil
from functools import cache

import torch
from model_types import stock_class, tiny_net
from torch.testing import assert_close
from transformers import AutoConfig

from every_command import Inputs
from support import FACT, load, make_tokenizer, tllm, weights, write_rows
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.forward import final_states
from tllm.ops.core.models.packing import pack
from tllm.ops.core.options import Sampling
from tllm.ops.core.storage.private_data import ledger_folder

# The first are short enough to be packed. The others pass every window and chunk of a tiny model.
SHORT = [[*range(5, 12)], [5, 6, 7, 40, 41], [9]]
LONG = [[*range(5, 25)], [5, 6, 7, 40, 41], [*range(190, 120, -1)]]
_TUNED = "--model @tuned --steps 1 --out OUT"
# `tuned` is the output of `align sft`; see `every_command` for the other names.
COMMANDS = {
    "inspect": "inspect --model @tuned --verify",
    "generate": "generate --model @tuned --prompt Hi --max-new-tokens 3",
    "chat": "chat --model @tuned --prompt Hi --max-new-tokens 3",
    "eval": "eval --model @tuned --facts @facts",
    "align": f"align dpo {_TUNED} --data @choices --lora-rank 2",
    "unlearn": f"unlearn {_TUNED} --forget @forget --retain @retain --forget-target 1 "
    "--retain-floor 0 --max-perplexity-ratio 1e6",
    "steer": "generate --model @tuned --profile @profile --prompt Hi --max-new-tokens 3",
    "dp-tune": "dp-tune --model @tuned --data @private --epsilon 1 --epochs 1 --batch-size 5 "
    "--ledger FRESH --out OUT",
    "watermark": f"watermark embed {_TUNED} --corpus @code --key KEY --trigger fixed --no-shadow "
    "--require p_value<=1",
    "fingerprint": "fingerprint create --model @tuned --independent @other --queries 4 --pool 8 "
    "--steps 2 --no-snapshots --key OUT",
    "audit": "audit --model @tuned --with sft=@forget",
    "diff": "diff @base @tuned",
}
_tokenizer = cache(lambda: make_tokenizer(chat=True))


def save_tiny(folder, kind, dtype=torch.float32, **changes):
    tiny_net(kind, **changes).to(dtype).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def whole_stock(folder):
    """With any vision tower. A tensor that is missing or left over is a failure."""
    kind = stock_class(AutoConfig.from_pretrained(folder))
    net, info = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not [*info["missing_keys"], *info["unexpected_keys"]], info
    return net.eval().requires_grad_(False)


def stock_logits(net, tokens):
    return net(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


@torch.no_grad()
def check_logits(model, net):
    for sequences in (SHORT, LONG):
        tree = pack(sequences)
        logits = model.logits(final_states(model, tree))
        for sequence, path in zip(sequences, tree.paths, strict=True):
            expected = stock_logits(net, sequence).clamp(min=-1e4)
            assert_close(logits[path][:, : expected.shape[1]], expected, atol=1e-4, rtol=0)


def check_generation(model, net, steps=10):
    answers = generate(model, LONG, Sampling(steps, stop_at_end=False))
    for prompt, answer in zip(LONG, answers, strict=True):
        for at in (0, steps // 2, steps - 1):
            logits = stock_logits(net, prompt + answer[:at])[-1]
            assert logits[answer[at]] >= logits.max() - 1e-4, "Generation differs from stock."


class Trial(Inputs):
    """Commands on one tiny model. `shared` has the inputs that do not depend on it."""

    def __init__(self, folder, base, shared):
        super().__init__(folder)
        self._base, self._shared = base, shared

    def run(self, line, name):
        place = self._root / name
        written = {"OUT": place / "out", "KEY": place / "key", "FRESH": place / "ledger"}
        parts = (word.partition("@") for word in shlex.split(line))
        words = [f"{a}{self.get(b)}" if at else written.get(a, a) for a, at, b in parts]
        shutil.rmtree(ledger_folder("").parent, ignore_errors=True)  # the rows repeat
        ran = tllm(*words)
        assert ran.status == 0, ran.stderr.strip().splitlines()[-1]
        return ran

    def _make(self, name):
        lines = {
            "tuned": "align sft --model @base --data @forget --steps 3 --lr 0.003 --out OUT",
            "profile": "steer fit --model @tuned --pairs @pairs --layer 1 --strength 1 "
            "--eval-text @retain --out OUT",
        }
        if name in lines:
            return self.run(lines[name], name).result["output"]
        if name == "fact":
            return write_rows(self._root / "fact.jsonl", [FACT])
        return self._base if name == "base" else self._shared.get(name)

    def check_tuning(self):
        """The tuned copy has the source's tensors, and stock transformers sees what it learnt."""
        tuned = self._root / "tuned/out"
        self.get("tuned")
        old, new = weights(self._base), weights(tuned)
        assert {n: t.shape for n, t in old.items()} == {n: t.shape for n, t in new.items()}
        before, after = whole_stock(self._base), whole_stock(tuned)
        assert self._loss(after) < self._loss(before) - 0.05, "The tuning was lost."
        check_logits(load(tuned), after)

    def check_edit(self):
        """Stock transformers gives the new answer, which it did not give before."""
        line = "edit --model @base --facts @fact --no-chat --collapse-ratio 1e9 --out OUT"
        edited = whole_stock(self.run(line, "edit").result["output"])
        asked, (answer,) = _tokenizer()([FACT["prompt"], f" {FACT['target']}"]).input_ids
        assert stock_logits(whole_stock(self._base), asked)[-1].argmax() != answer
        assert stock_logits(edited, asked)[-1].argmax() == answer, "The edit was lost."

    def _loss(self, net):
        losses = []
        for row in self.rows("forget"):
            turns = [("user", row["question"]), ("assistant", row["answer"])]
            messages = [{"role": role, "content": content} for role, content in turns]
            ids = _tokenizer().apply_chat_template(messages).input_ids
            asked = _tokenizer().apply_chat_template(messages[:1], add_generation_prompt=True)
            logs = stock_logits(net, ids).log_softmax(1)
            losses += [-logs[at - 1, ids[at]] for at in range(len(asked.input_ids), len(ids) - 1)]
        return float(torch.stack(losses).mean())
