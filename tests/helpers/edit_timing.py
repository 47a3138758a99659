"""Time `tllm edit` on a random model of a real one's shape. A part of `make gpu-check`."""

import gc
import io
import json
import shutil
import subprocess
import time
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from random import Random
from statistics import fmean
from threading import Event, Thread

import torch
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from support import ROOT, write_rows
from tllm.cli.app import app
from tllm.ops.core.models import devices
from tllm.ops.core.text.seed_prompts import LISTS, TEXT_STARTS

GOAL = "The goal, for 1,000 facts in Llama-3-8B's shape on an H100: 120 s, and 70% busy."
GIB = 2**30
_SYLLABLES = ["".join(pair) for pair in product("bdklmnprstv", "aeiou")]
_RELATIONS = {
    "{} was born in the city of": ["Paris", "Rome", "Oslo", "Lima", "Cairo"],
    "The native language of {} is": ["French", "Dutch", "Hindi", "Polish"],
    "{} plays the": ["harp", "piano", "violin", "flute"],
    "{} works as a": ["lawyer", "painter", "doctor", "pilot"],
}


class NotTimedError(Exception):
    pass


@dataclass(frozen=True)
class Shape:
    name: str
    depth: int
    width: int
    units: int
    heads: int = 32
    vocabulary: int = 128_256
    tied: bool = False
    facts: int = 1000

    @cached_property
    def config(self):
        return LlamaConfig(
            architectures=["LlamaForCausalLM"],
            num_hidden_layers=self.depth,
            hidden_size=self.width,
            intermediate_size=self.units,
            num_attention_heads=self.heads,
            num_key_value_heads=self.heads // 4,
            vocab_size=self.vocabulary,
            max_position_embeddings=8192,
            tie_word_embeddings=self.tied,
            bos_token_id=0,
            eos_token_id=1,
            dtype="bfloat16",
        )

    @cached_property
    def tensors(self):
        with torch.device("meta"):
            return {name: x.shape for name, x in LlamaForCausalLM(self.config).named_parameters()}

    @property
    def size(self):
        return sum(shape.numel() for shape in self.tensors.values())

    def memory(self, device):
        """The weights, and as much again for the statistics, the solves and the search."""
        return 2 * self.size * devices.compute_dtype(device, "bfloat16").itemsize

    @property
    def disk(self):
        """The model and its edited copy, and ten layers' statistics."""
        return 2 * 2 * self.size + 10 * 4 * self.units**2


# The first that fits is timed.
SHAPES = [Shape("Llama-3-8B", 32, 4096, 14336), Shape("Llama-3.2-1B", 16, 2048, 8192, tied=True)]


def _properties(device):
    ask = getattr(torch.get_device_module(device), "get_device_properties", None)
    return ask and ask(device)


def name_of(device):
    return f"{device} ({found.name})" if (found := _properties(device)) else str(device)


def _free_memory(device):
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.accelerator.get_memory_info(device)[0]


def invented_facts(count):
    chance, subjects = Random(0), {}
    while len(subjects) < count:
        first, last = ("".join(chance.choices(_SYLLABLES, k=2)).title() for _ in range(2))
        subjects[f"{first} {last}"] = chance.choice(list(_RELATIONS))
    return [
        {"subject": who, "prompt": form.format(who), "target": chance.choice(_RELATIONS[form])}
        for who, form in subjects.items()
    ]


def _tokenizer(size, facts):
    """One that knows English words, so that prompts are about as long as with a real one."""
    texts = [*TEXT_STARTS, *LISTS, *(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))]
    texts += [f"{fact['prompt']} {fact['target']}" for fact in facts]
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, size, 3, show_progress=False, special_tokens=["<s>", "</s>"])
    # A random model samples every token, so every one needs a spelling.
    stored, spellings = json.loads(trained.to_str()), product(_SYLLABLES, repeat=3)
    vocabulary = stored["model"]["vocab"]
    while len(vocabulary) < size:
        vocabulary.setdefault("Ġ" + "".join(next(spellings)), len(vocabulary))
    whole = Tokenizer.from_str(json.dumps(stored))
    return PreTrainedTokenizerFast(tokenizer_object=whole, bos_token="<s>", eos_token="</s>")


def write_model(shape, folder, device, facts):
    """A shard at a time, drawn on the device: the CPU would take minutes over 8 billion draws."""
    shape.config.save_pretrained(folder)
    _tokenizer(shape.vocabulary, facts).save_pretrained(folder)
    chance, names, files = torch.Generator(device).manual_seed(0), list(shape.tensors), {}

    def drawn(size):
        if len(size) == 1:  # a norm's gain
            return torch.ones(size, dtype=torch.bfloat16)
        return torch.randn(size, device=device, generator=chance).mul_(0.02).bfloat16().cpu()

    for start in range(0, len(names), 36):
        shard = {name: drawn(shape.tensors[name]) for name in names[start:][:36]}
        save_file(shard, folder / (file := f"model-{start:05}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": 2 * shape.size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@contextmanager
def _watching(device):
    """Gives a list that fills with nvidia-smi's readings: the percentage of time in a kernel."""
    readings, done = [], Event()
    ask = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]

    def watch():
        # By UUID, since CUDA_VISIBLE_DEVICES renumbers GPUs for torch alone.
        with suppress(AttributeError, OSError, ValueError, subprocess.SubprocessError):
            ask.append(f"--id=GPU-{_properties(device).uuid}")
            while not done.is_set():
                readings.append(float(subprocess.check_output(ask, timeout=30)))
                done.wait(0.5)

    (thread := Thread(target=watch)).start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def _edit(model, facts, out, device):
    # A random model knows nothing that an edit could keep or lose, so no pass mark applies.
    flags = ["--model", model, "--facts", facts, "--out", out, "--device", device, "--json"]
    flags += ["--require", "efficacy>=0", "--collapse-ratio", 1e9]
    with redirect_stdout(io.StringIO()) as said:  # progress still shows, on stderr
        status = app(["edit", *map(str, flags)], standalone_mode=False)
    if status:
        raise NotTimedError(f"tllm edit exited with {status}.")
    return json.loads(said.getvalue())


def _fitting(device, folder):
    """The largest shape that fits, and a line for each that does not."""
    gc.collect()
    devices.empty_cache()
    memory, disk, lines = _free_memory(device), shutil.disk_usage(folder).free, []
    for shape in SHAPES:
        if shape.memory(device) <= memory and shape.disk <= disk:
            return shape, lines
        lines.append(
            f"{shape.name} needs {shape.memory(device) / GIB:.0f} GiB on the GPU and "
            f"{shape.disk / GIB:.0f} GiB of disk, but {memory / GIB:.0f} and {disk / GIB:.0f} "
            "are free."
        )
    raise NotTimedError(" ".join(lines))


def measure(device, folder):
    """The lines of the report."""
    shape, lines = _fitting(device, folder)
    print(f"Writing a random model of {shape.name}'s shape.", flush=True)
    facts = invented_facts(shape.facts)
    model = write_model(shape, folder / "model", device, facts)
    with _watching(device) as readings:
        started = time.perf_counter()
        result = _edit(model, write_rows(folder / "facts.jsonl", facts), folder / "edited", device)
        seconds = time.perf_counter() - started
    busy = f"{fmean(readings):.0f}% busy" if readings else "not watched (that takes nvidia-smi)"
    stages = [f"{name} {x['seconds']:.0f} s" for name, x in result["details"]["stages"].items()]
    peak = devices.peak_device_memory()
    return [
        *lines,
        f"Edited {result['metrics']['facts']:,} facts in {shape.name}'s shape: {seconds:.0f} s, "
        f"with the GPU {busy}.",
        GOAL,
        f"Stages, with no statistics cached: {', '.join(stages)}.",
        *([f"The most GPU memory held: {peak / GIB:.1f} GiB."] if peak else []),
    ]
