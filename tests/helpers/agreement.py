"""Run a command on an accelerator and on the CPU, and say where the results differ."""

import math
import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from safetensors.torch import load_file

from every_command import RUNS
from support import tllm
from tllm.ops.core.storage.cache import cache_folder

_TUNED = "--model @gpt2 --steps 2 --lr 0.01 --out OUT"
_SETS = "--forget @forget --retain @retain"
_UNLEARNED = f"--model @@align_sft {_SETS} --steps 2 --lr 0.01 --forget-target 1 --out OUT"
# Without a margin, no row would be left to train on.
_UNLEARNED += " --margin 100 --retain-floor 0 --max-perplexity-ratio 1e6"
_QUICK = "--text-weight 0 --eval-text @texts"
_WHITENED = f"{_UNLEARNED.replace(' --lr 0.01', '')} {_QUICK}"
_PRIVATE = (
    "--epsilon 8 --epochs 1 --batch-size 5 --ledger FRESH --not-private-seeded-noise --out OUT"
)
_SORTED = f"--data @tickets --labels harp,Rome --eval-data @public {_PRIVATE} --min-steps 2"
_ASKED = "--prompt Hi --max-new-tokens 3"
_KEY = "--queries 4 --pool 8 --steps 2 --key OUT"
_REWARDS = "--reward a=@forget --reward b=@chosen"
# Each name is a command, and after a colon what sets this run apart from its smallest.
CASES = RUNS | {
    # These three replace a smallest run that is slow, or whose result is left to chance.
    "unlearn": f"{_UNLEARNED} --method npo {_QUICK}",
    "dp-tune": f"--model @gpt2 --data @private {_PRIVATE}",
    "align experts sweep": f"--model @@align_experts {_REWARDS} --parts 1 --mixtures soup",
    "edit: grown": "--model @gpt2 --facts @facts --grow --require efficacy>=0 --out OUT",
    "dp-tune: full": f"--model @gpt2 --data @private {_PRIVATE} --full --proxy @texts",
    "dp-tune: encoder": f"--model @bert {_SORTED}",
    "dp-tune: decoder": f"--model @gpt2 {_SORTED}",
    "unlearn: prism": f"{_UNLEARNED} --method prism",
    "unlearn: kfac": f"{_WHITENED} --method kfac",
    "unlearn: repselect": f"{_WHITENED} --method repselect",
    "unlearn: distill": f"{_WHITENED} --method distill --earlier @gpt2",
    "unlearn: rmu": f"{_UNLEARNED} --method rmu {_QUICK}",
    "generate: sampled": f"--model @gpt2 {_ASKED} --temperature 1 --top-p 0.9",
    "generate: steered": f"--model @gpt2 {_ASKED} --profile @@steer_fit",
    "generate: experts": f"--model @@align_experts {_ASKED} --preference a=1,b=3",
    "generate: masked": f"--model @@align_masked {_ASKED} --monitor",
    "generate: adapter": f"--model @adapter {_ASKED}",
    "eval: unlearning": f"--model @@align_sft {_SETS} --relearn --relearn-steps 1 --quantize",
    "diff: answers": "@gpt2 @@align_sft --prompts @forget --max-new-tokens 2",
    "align sft: adapter": f"{_TUNED} --data @forget --adapter --gradient-checkpointing",
    "align sft: 16-bit base": f"{_TUNED} --data @forget --base-dtype bfloat16",
    "align sft: 4-bit base": f"{_TUNED} --data @forget --base-dtype nf4",
    "align experts: routers": f"{RUNS['align experts']} {_REWARDS} --steps 1",
    "align modalities: tokens": f"{RUNS['align modalities']} --epochs 1 --token-weight 0.1",
    "align attributes: baselines": "--model @vlm --data @pictures --epochs 0.5 --out OUT "
    "--method atttok --tune-vision",
    "steer fit: gated": "--model @gpt2 --pairs @pairs --gate --eval-text @retain --out OUT",
    "steer heads: gradient": "--model @clip --images @pictures --template {} --first-layer 1 "
    "--ranking gradient --out OUT",
    "steer diffusion: variance": "--model @learning --anchor @learned --strength 0.5 --steps 2 "
    "--samples 2 --reward brightness --out OUT",
    "watermark embed: optimised": f"{_TUNED} --corpus @code --key KEY --require p_value<=1",
    "fingerprint create: snapshots": f"--model @gpt2 --independent @other {_KEY}",
    "fingerprint create: images": f"--model @vit --independent @other_vit {_KEY}",
    "fingerprint create: labels": f"--model @sorter --independent @other_sorter {_KEY}",
}

# These compute nothing on an accelerator, or only with flags that their smallest run lacks.
ON_CPU = {"inspect", "diff", "edit list", "align experts", "steer export", "simulate-market"}
ON_CPU |= {"dp-tune plan", "dp-tune account", "fingerprint transfer", "fingerprint weights"}
ON_CPU |= {c for c in RUNS if c.startswith(("align agent ", "align preferences", "mpc-infer"))}
# These round on every device, so they agree only as bfloat16 does.
COARSE = {"align sft: 16-bit base", "align sft: 4-bit base"}
# These run until they are stopped. `mpc-infer` starts both.
SERVICES = {"mpc-infer dealer", "mpc-infer serve"}
_VISION = ("align modalities", "align attributes", "steer heads", "steer diffusion")
VISION = [case for case in CASES if case.startswith(_VISION)]
_OWN_MODELS = ("@encoder", "@@align_masked", "@bert", "@vit", "@sorter")
# Those whose models `Inputs` can replace with another kind.
LANGUAGE = [
    case
    for case, flags in CASES.items()
    if case not in {*ON_CPU, *VISION} and not any(name in flags for name in _OWN_MODELS)
]
# Times, what a cache spares, and the order among pictures that tie.
_UNSTEADY = ["seconds", "setup_bytes", "recall_at_1", "].images["]


def command_of(case):
    return case.partition(":")[0]


@dataclass(frozen=True)
class Outcome:
    status: int
    stderr: str
    said: list  # the metrics, or the rows
    change: dict  # each tensor written, less the input's of that name


@contextmanager
def _repeatable():
    """The same secrets every time, and a cache that has only compiled kernels in it."""
    (kernels := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TLLM_CACHE=cache),
        mock.patch("random._urandom", Random(0).randbytes),  # where `secrets` draws from
    ):
        Path(cache, "kernels").symlink_to(kernels)
        yield


def _tensors(place):
    files = sorted(place.glob("*.safetensors")) if place.is_dir() else []
    return {name: x.double() for file in files for name, x in load_file(file).items()}


def run(case, inputs, folder, *flags):
    """`folder` is scratch space. Results name it, so give the same one to runs that must agree."""
    command = command_of(case)
    arguments = inputs.arguments(command, folder, CASES[case])
    source = Path(arguments[1] if arguments[0] == "--model" else folder / "none")
    folder.mkdir()
    try:
        # bitsandbytes would compile its fallbacks, once for each shape.
        with _repeatable(), torch.compiler.set_stance("force_eager"):
            ran = tllm(*command.split(), *arguments, "--json", "--quiet", *flags)
        before, after = _tensors(source), _tensors(folder / "out")
    finally:
        shutil.rmtree(folder)
    change = {
        name: x - before[name] if name in before and before[name].shape == x.shape else x
        for name, x in after.items()
    }
    return Outcome(ran.status, ran.stderr, [row.get("metrics", row) for row in ran.rows], change)


def _leaves(value, path=""):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}.{key}" if isinstance(key, str) else f"{path}[{key}]")
    else:
        yield path, value


def _norm(tensors):
    return math.sqrt(sum(float(x.square().sum()) for x in tensors))


def differences(cpu, found, *, rounded=False):
    """A line for each. If the device `rounded` to bfloat16, choices and counts may differ."""
    if cpu.status not in {0, 3} or found.status != cpu.status:
        return [f"status {found.status}, and {cpu.status} on the CPU: {found.stderr or cpu.stderr}"]
    wanted, got, lines = dict(_leaves(cpu.said)), dict(_leaves(found.said)), []
    tolerance = 0.1 if rounded else 1e-3
    for path in wanted | got:
        a, b = wanted.get(path), got.get(path)
        if any(word in path for word in _UNSTEADY):
            continue
        if isinstance(a, float) and isinstance(b, float):
            same = math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance)
        else:
            same = a == b or (rounded and type(a) is type(b))
        if not same:
            lines.append(f"{path} is {b!r}, and {a!r} on the CPU")
    if cpu.change.keys() != found.change.keys():
        return [*lines, f"other tensors: {sorted(cpu.change.keys() ^ found.change.keys())}"]
    gap = _norm(found.change[name] - x for name, x in cpu.change.items())
    if not gap <= (0.5 if rounded else 0.02) * (size := _norm(cpu.change.values())):
        lines.append(f"the saved change, of norm {size:.3g}, is {gap:.3g} from the CPU's")
    return lines
