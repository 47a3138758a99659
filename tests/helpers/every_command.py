"""The smallest real run of every command, and the inputs that those runs need."""

import os
import shlex
import shutil
from functools import cache, partial

import numpy as np
import torch
from model_types import tiny_net

import vision_support
from support import (
    CONFIGS,
    FACTS,
    FORGET,
    RETAIN,
    ROOT,
    background,
    make_encoder,
    make_model,
    make_tokenizer,
    tllm,
    write_rows,
)
from tllm.ops.core.storage.private_data import ledger_folder
from tllm.ops.mpc_infer import deal, serve

# @name is an input, and @@name the output of that command. OUT and KEY are what a run writes.
_TUNED = "--model @gpt2 --steps 1 --lr 0.01 --out OUT"
_SETS = "--forget @forget --retain @retain"
_PRIVATELY = "--prompt Rome --max-new-tokens 1"
RUNS = {
    "edit": "--model @gpt2 --facts @facts --steps 2 --no-finish --require efficacy>=0 --out OUT",
    "edit list": "--model @@edit",
    "unlearn": f"--model @@align_sft {_SETS} --method npo --steps 2 --forget-target 1 --out OUT",
    "generate": "--model @gpt2 --prompt Hi --max-new-tokens 2",
    "chat": "--model @llama --prompt Hi --max-new-tokens 2",
    "eval": "--model @gpt2 --facts @facts",
    "inspect": "--model @gpt2",
    "diff": "@gpt2 @@align_sft",
    "audit": "--model @@align_sft --with sft=@forget --html OUT",
    "repair": "--model @@align_sft --with sft=@forget --out OUT",
    "align sft": "--model @gpt2 --data @forget --steps 20 --lr 0.01 --out OUT",
    "align dpo": f"{_TUNED} --data @choices",
    "align distill": f"{_TUNED} --teacher @other --data @prompts --max-new-tokens 2 --no-control",
    "align noise": f"{_TUNED} --data @tasks",
    "align masked": "--model @encoder --data @labelled --steps 1 --eval-rows 2 --out OUT",
    "align agent": f"{_TUNED} --episodes @@align_agent_play",
    "align agent play": "--env @tidy --policy solution --seeds 3 --out OUT",
    "align agent tree": "--episodes @@align_agent_play",
    "align experts": "--model @gpt2 --expert a=@@align_sft --expert b=@@align_dpo --out OUT",
    "align experts export": "--model @@align_experts --preference a=1,b=3 --out OUT",
    "align experts sweep": "--model @@align_experts --reward a=@forget --reward b=@retain "
    "--parts 1 --mixtures soup",
    "align modalities": "--pairs @captions --image-model @clip --no-baselines --out OUT",
    "align modalities embed": "--adapter @@align_modalities --images @pictures --out OUT",
    "align modalities retrieve": "--adapter @@align_modalities --images @pictures --text red",
    "align attributes": "--model @vlm --data @pictures --epochs 0.5 --no-baselines --out OUT",
    "align attributes predict": "--model @@align_attributes --images @pictures --max-new-tokens 1",
    "align preferences": "--rankings @rankings --bootstrap 0 --out OUT",
    "align preferences predict": "--preferences @@align_preferences",
    "align preferences menu": "--preferences @@align_preferences --size 2",
    "align preferences types": "--preferences @@align_preferences --count 4 --out OUT",
    "simulate-market": "--scores @@align_preferences_types",
    "simulate-market enter": f"{_TUNED} --incumbent @other --data a=@forget --data b=@retain",
    "steer fit": "--model @gpt2 --pairs @pairs --layer 1 --strength 1 "
    "--eval-text @retain --out OUT",
    "steer bake": "--profile @@steer_fit --out OUT",
    "steer export": "--profile @llama_profile --out OUT",
    "steer reason": "--model @llama --questions @questions --method single "
    "--max-new-tokens 2 --out OUT",
    "steer heads": "--model @clip --images @pictures --template {} --first-layer 1 "
    "--no-baselines --out OUT",
    "steer heads classify": "--model @@steer_heads --images @pictures",
    "steer diffusion": "--model @pipeline --anchor @anchor --steps 2 --samples 1 --out OUT",
    "dp-tune": "--model @gpt2 --data @private --epsilon 1 --epochs 1 --batch-size 5 "
    "--ledger FRESH --out OUT",
    "dp-tune plan": "--records 8 --epsilon 1 --epochs 1",
    "dp-tune account": "--sample-rate 1 --steps 1 --noise-multiplier 9 --delta 1e-3",
    "mpc-infer": f"--model @gpt2 {_PRIVATELY}",
    "mpc-infer calibrate": "--model @gpt2 --out OUT",
    "mpc-infer certificates": "--role client --out OUT",
    "mpc-infer dealer": "--listen 127.0.0.1:0",
    "mpc-infer serve": "--model @gpt2 --listen 127.0.0.1:0 --dealer @dealer",
    "mpc-infer query": f"--server @server --dealer @dealer {_PRIVATELY}",
    "watermark embed": f"{_TUNED} --corpus @code --key KEY --trigger fixed --no-shadow "
    "--require p_value<=1",
    "watermark verify": "--model @gpt2 --key @watermark_key",
    "fingerprint create": "--model @gpt2 --independent @other --queries 4 --pool 8 --steps 2 "
    "--no-snapshots --key OUT",
    "fingerprint verify": "--model @gpt2 --key @@fingerprint_create",
    "fingerprint weights": "--model @gpt2 --suspect @@align_sft",
    "fingerprint similarity": "--model @gpt2 --model @other --prompts @prompts --k 2",
    "fingerprint transfer": "--outcomes @outcomes",
}

_WORDS = ["harp", "Rome", "green", "Paris"]
_ROWS = {
    "facts": FACTS,
    "forget": FORGET,
    "retain": RETAIN,
    "private": RETAIN,
    "choices": [{"prompt": word, "chosen": "Yes.", "rejected": "No."} for word in _WORDS],
    "prompts": [{"prompt": f"{a} is {b} {n}"} for a in _WORDS for b in _WORDS for n in range(3)],
    "tasks": [{"instruction": a, "input": b, "target": a} for a in _WORDS for b in _WORDS[:2]],
    "labelled": [
        {"prompt": f"Say {n}", "response": _WORDS[n % 2], "is_safe": n % 2 > 0} for n in range(10)
    ],
    "rankings": [{"ranking": (_WORDS * 2)[n % 4 :][:3]} for n in range(12)],
    "texts": [{"text": f"{a} or {n}"} for a in _WORDS for n in range(5)],
    "chosen": [{"prompt": word, "response": "Yes."} for word in _WORDS],
    "tickets": [{"text": f"{n} is {word}", "label": word} for n in range(8) for word in _WORDS[:2]],
    "public": [{"text": f"{word} at {n}", "label": word} for n in range(8) for word in _WORDS[:2]],
    "pairs": [{"with": f"{n} is green", "without": f"{n} is Rome"} for n in range(8)],
    "questions": [{"question": "What is 1 + 0?", "answer": "1"}],
    "outcomes": [
        {"model": model, "case_id": case, "score": score}
        for model, row in zip("abc", np.random.default_rng(0).random((3, 9)).tolist(), strict=True)
        for case, score in enumerate(row)
    ],
}


def _any_model(folder, family, depth, seed=0, dtype=torch.float32, chat=False):
    tiny_net(family, depth, seed).to(dtype).save_pretrained(folder)
    make_tokenizer(chat=chat).save_pretrained(folder)
    return folder


class Inputs:
    """Each is made once, when a run first names it."""

    def __init__(self, root, **models):
        """`models` goes to `make_model`, to put another kind in the language models' places."""
        self._root, self._models, self.get = root, models, cache(self._make)

    def arguments(self, command, folder, flags=None):
        """What follows the command's name, for a run that writes in `folder`."""
        shutil.rmtree(ledger_folder("").parent, ignore_errors=True)  # so that a run can repeat
        fresh = self._root / f"ledger-{os.urandom(8).hex()}"
        written = {"OUT": folder / "out", "KEY": folder / "key", "FRESH": fresh}
        parts = (word.partition("@") for word in shlex.split(flags or RUNS[command]))
        return [f"{a}{self.get(b)}" if at else str(written.get(a, a)) for a, at, b in parts]

    def rows(self, name):
        return _ROWS.get(name, [])

    def _run(self, command, folder):
        ran = tllm(*command.split(), *self.arguments(command, folder), "--device", "cpu")
        assert ran.status == 0, ran.stderr
        return folder

    def _make(self, name):
        place = self._root / name
        if rows := self.rows(name):
            return write_rows(place.with_suffix(".jsonl"), rows)
        if name.startswith("@"):
            return self._run(name[1:].replace("_", " "), place) / "out"

        def shallow(place, **own):
            choices = {"family": "gpt2", "depth": 2} | own | self._models
            return (make_model if choices["family"] in CONFIGS else _any_model)(place, **choices)

        depth = self._models.get("depth", 2)
        encoder = partial(make_encoder, depth=depth)
        classifier = partial(vision_support.make_classifier, depth=depth)
        makers = {
            "gpt2": shallow,
            "other": partial(shallow, seed=1),
            "llama": partial(shallow, family="llama", chat=True),
            "encoder": partial(encoder, kind="distilbert"),
            "clip": vision_support.planted_clip,
            "vlm": vision_support.make_vlm,
            "pictures": vision_support.colour_folders,
            "pipeline": partial(vision_support.unconditional, seed=0),
            "anchor": partial(vision_support.unconditional, seed=1),
            "learning": partial(vision_support.unconditional, seed=0, variance="learned_range"),
            "learned": partial(vision_support.unconditional, seed=1, variance="learned_range"),
            "bert": partial(encoder, kind="bert"),
            "vit": partial(classifier, kind="image", seed=0),
            "other_vit": partial(classifier, kind="image", seed=1),
            "sorter": partial(classifier, kind="text", seed=0),
            "other_sorter": partial(classifier, kind="text", seed=1),
            "tidy": lambda _: ROOT / "examples/agent/tidy.py",
            "dealer": lambda _: background(deal),
            "server": lambda _: background(serve, self.get("gpt2"), dealer=self.get("dealer")),
            "watermark_key": lambda _: self.get("@watermark_embed").with_name("key"),
        }
        return (makers.get(name) or getattr(self, f"_{name}"))(place)

    def _captions(self, place):
        paths = sorted(self.get("pictures").glob("*/*"))
        rows = [{"image": str(path), "text": path.parent.name} for path in paths]
        return write_rows(place.with_suffix(".jsonl"), rows)

    def _adapter(self, place):
        flags = [*self.arguments("align sft", place), "--adapter", "--device", "cpu"]
        return tllm("align", "sft", *flags).result["output"]

    def _code(self, place):
        place.mkdir()
        for file in "abcd":
            code = "".join(f"def {file}{i}():\n x = []\n" for i in range(10, 26))
            (place / f"{file}.py").write_text(code)
        return place

    def _llama_profile(self, place):
        flags = [*self.arguments("steer fit", place), "--model", self.get("llama")]
        flags += ["--device", "cpu"]
        return tllm("steer", "fit", *flags).result["output"]
