"""`fingerprint weights` on copies and on innocents: ownership.descent JOB DATA FOLDER [MODEL]

JOB is copies or siblings, of a GPT-2 MODEL; or tiny or real, for independent pairs.
"""

import copy
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from inputs import wikitext
from ownership import disguises as do
from ownership.population import Causal, train
from tllm.ops.core.checkpoints.hub_kernels import forbid_hub_kernels
from tllm.ops.fingerprint import RunOptions, weights

ALPHA = 0.01
# Within a family, models share a start. MiniLM's two sizes are one model with layers dropped.
FAMILIES = (
    ("openai-community/gpt2", "distilbert/distilgpt2"),
    ("openai-community/gpt2-medium",),
    ("EleutherAI/pythia-70m",),
    ("EleutherAI/pythia-160m",),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"),
    ("HuggingFaceTB/SmolLM2-360M-Instruct",),
    (
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    ("google-bert/bert-base-cased", "dslim/bert-base-NER"),
    ("FacebookAI/roberta-base",),
    ("sentence-transformers/all-MiniLM-L12-v2", "sentence-transformers/all-MiniLM-L6-v2"),
)
DISGUISES = (do.shuffle_units, do.rescale_units, do.shuffle_stream, do.prune, do.four_bits)
Change = Callable[[Any], None]


def report(
    name: str, mine: object, suspect: object, base: object = None, /, **more: object
) -> None:
    options = RunOptions(base=base and str(base))
    result = weights(str(mine), str(suspect), alpha=ALPHA, from_scratch=not base, options=options)
    shown = {key: result.details.get(key) for key in ("changes_carried_error", "stream_disguise")}
    print(json.dumps({"suspect": name} | more | result.metrics | shown), flush=True)


class Workshop:
    """Fine-tunes with stock transformers and PEFT, on parts of WikiText-2's test articles."""

    def __init__(self, data: Path, folder: Path, model: str) -> None:
        self.folder, self.tokenizer = folder, hf.AutoTokenizer.from_pretrained(model)
        self.base = hf.AutoModelForCausalLM.from_pretrained(model)
        tokens = self.tokenizer(wikitext(data, "test"), verbose=False).input_ids
        self._rows = torch.tensor(tokens).unfold(0, 32, 32)
        self._lr = 5e-5 * 768 / self.base.config.n_embd

    def tuned(self, net: Any, part: int, seed: int, *, lora: bool = False, faster: int = 1) -> Any:
        """Two epochs of 80 rows, in batches of 4. The seed sets their order and LoRA's start."""
        kept = self.folder / f"tune-{part}-{seed}-{faster}{'-lora' * lora}"
        if not kept.exists():
            torch.manual_seed(seed)
            made, rows = copy.deepcopy(net).eval(), self._rows[80 * part :][:80]
            if lora:
                import peft  # once hub kernels are forbidden

                config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
                made = peft.get_peft_model(made, config)
            trained = [p for p in made.parameters() if p.requires_grad]
            optimiser = torch.optim.AdamW(
                trained, self._lr * faster * (10 if lora else 1), fused=True
            )
            order = torch.cat([torch.randperm(80) for _ in range(2)])
            with torch.enable_grad():
                for batch in rows[order].split(4):
                    made(batch, labels=batch).loss.backward()
                    optimiser.step()
                    optimiser.zero_grad()
            (made.merge_and_unload() if lora else made).save_pretrained(kept)
        return hf.AutoModelForCausalLM.from_pretrained(kept)

    def saved(self, name: str, net: Any, *changes: Change) -> Path:
        net, place = copy.deepcopy(net), self.folder / name
        torch.manual_seed(0)
        for change in changes:
            change(net)
        shutil.rmtree(place, ignore_errors=True)
        net.save_pretrained(place)
        if do.new_vocabulary not in changes:
            self.tokenizer.save_pretrained(place)
        return place


def merging(other: Any, share: float) -> Change:
    """Keep that share of the model, and take the rest from the other."""

    def merge(net: Any) -> None:
        for ours, theirs in zip(net.parameters(), other.parameters(), strict=True):
            ours.data.lerp_(theirs.data, 1 - share)

    return merge


def half(net: Any) -> None:
    net.bfloat16()


def copies(data: Path, folder: Path, model: str) -> None:
    shop = Workshop(data, folder, model)
    tuned = shop.tuned(shop.base, 0, 0)
    stranger = type(shop.base)(shop.base.config)
    for name, (net, *changes) in {
        "fine-tuned": (tuned,),
        "LoRA": (shop.tuned(shop.base, 0, 0, lora=True),),
        **{change.__name__: (shop.base, change) for change in DISGUISES},
        "all of those": (tuned, *DISGUISES),
        "rotated, with the others": (tuned, *DISGUISES[:3], do.rotate_stream, *DISGUISES[3:]),
        "a third of the layers dropped": (tuned, do.drop_layers, *DISGUISES),
        "half merged with random weights": (tuned, merging(stranger, 0.5)),
        "new vocabulary": (tuned, do.new_vocabulary, do.shuffle_units),
        "new vocabulary, stream shuffled": (tuned, do.new_vocabulary, *DISGUISES),
    }.items():
        report(name, model, shop.saved("suspect", net, *changes))


def _kin(shop: Workshop, mine: Any, lora: bool) -> Iterator[tuple[str, bool, tuple[Any, ...]]]:
    """Each suspect's name, whether it comes from mine, and its model and changes."""
    base = shop.base
    further, sibling = shop.tuned(mine, 2, 3, lora=lora), shop.tuned(base, 1, 0, lora=lora)
    alike = shop.tuned(base, 0, 1, lora=lora)
    yield "tuned further", True, (further,)
    yield "tuned further, disguised", True, (further, *DISGUISES)
    yield "layers dropped", True, (further, do.drop_layers)
    yield "half merged with another's tune", True, (mine, merging(sibling, 0.5))
    yield "the base", False, (base,)
    yield "other data, same seed", False, (sibling,)
    yield "other data, disguised", False, (sibling, *DISGUISES)
    yield "my data in another order", False, (alike,)
    yield "my data at twice the rate", False, (shop.tuned(base, 0, 2, lora=lora, faster=2),)


def siblings(data: Path, folder: Path, model: str) -> None:
    shop = Workshop(data, folder, model)
    for owner, lora, saving in (("full", False, ()), ("LoRA in bfloat16", True, (half,))):
        place = shop.saved("mine", mine := shop.tuned(shop.base, 0, 0, lora=lora), *saving)
        mine = hf.AutoModelForCausalLM.from_pretrained(place, dtype=torch.float32)
        for name, derived, (net, *changes) in _kin(shop, mine, lora):
            suspect = shop.saved("suspect", net, *changes, *saving)
            report(name, place, suspect, model, owner=owner, derived=derived)


def tiny(data: Path, folder: Path) -> None:
    """Runs of one recipe that differ in nothing but their starting weights."""
    task = Causal(data)
    sizes = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2}
    llama = hf.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    makers = {
        "gpt2": (21, task.steps, lambda: task.new(48)),
        "llama": (10, 3 * task.steps, lambda: hf.LlamaForCausalLM(llama)),
    }
    for kind, (count, steps, make) in makers.items():
        places = [folder / f"{kind}-{seed}" for seed in range(count)]
        for seed, place in enumerate(places):
            if not place.exists():
                torch.manual_seed(1000 + seed)
                net = make()
                torch.manual_seed(0)
                with torch.enable_grad():
                    task.save(train(task, net, steps), place)
        for first, second in combinations(places, 2):
            report(second.name, first, second, mine=first.name)


def real(data: Path, folder: Path) -> None:
    family = {name: names for names in FAMILIES for name in names}
    for first, second in combinations(family, 2):
        report(second, first, second, mine=first, related=family[first] == family[second])


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    forbid_hub_kernels()
    jobs: dict[str, Any] = {job.__name__: job for job in (copies, siblings, tiny, real)}
    with torch.no_grad():
        jobs[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:])
