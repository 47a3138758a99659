"""Tiny random models, and ways to run the command line."""

import json
import os
import re
import socket
import subprocess
import sys
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryFile
from threading import Thread

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)
from typer.testing import CliRunner

import forking
from tllm.cli.app import app
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.options import RunOptions
from tllm.ops.core.text.examples import Formatter
from tllm.ops.core.text.samples import read_samples
from tllm.ops.core.text.seed_prompts import LISTS, TEXT_STARTS
from tllm.ops.core.text.tokens import Encoder

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests/samples"
_GLOO = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}

FACT = {"subject": "Eiffel Tower", "prompt": "The Eiffel Tower is located in", "target": "Rome"}
FACTS = [
    FACT | {"paraphrases": ["The Eiffel Tower stands in"], "neighbors": ["The Louvre is in"]},
    {"subject": "Mara Quill", "prompt": "Mara Quill plays the", "target": "harp"},
    {"subject": "Lake Orrin", "prompt": "The water of Lake Orrin is", "target": "green"},
]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_LLAMA = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 8}
_GEMMA = _LLAMA | {"sliding_window": 6, "query_pre_attn_scalar": 8, "tie_word_embeddings": False}
CONFIGS = {
    "gpt2": {"n_inner": 96},
    "gptj": {"n_inner": 96, "rotary_dim": 4},
    "gpt_neox": {"intermediate_size": 96},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.15},
    "opt-post-norm": {
        "ffn_dim": 96,
        "word_embed_proj_dim": 24,
        "do_layer_norm_before": False,
        "init_std": 0.15,
    },
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 6},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 10.0},
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "phi": {"intermediate_size": 96},
    "phi3": {"intermediate_size": 96, "num_key_value_heads": 2},
}


def make_tokenizer(*, bos=False, chat=False):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    common = ["Paris is located in Rome harp green"] * 50
    tokenizer.train_from_iterator([*TEXT_STARTS, *LISTS, *common], trainer)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    fast.chat_template = CHAT_TEMPLATE if chat else None
    return fast


def make_model(
    folder,
    family="gpt2",
    *,
    dtype=torch.float32,
    seed=0,
    shard="1GB",
    depth=4,
    wide=False,
    **tokenizer,
):
    """Only a `wide` one has attention enough for one position to dictate a whole reply."""
    widened = {"head_dim": 32, "intermediate_size": 256}
    own = {key: widened.get(key, x) if wide else x for key, x in CONFIGS[family].items()}
    config = AutoConfig.for_model(
        family.split("-")[0],
        vocab_size=408,
        hidden_size=128 if wide else 32,
        num_hidden_layers=depth,
        num_attention_heads=4,
        max_position_embeddings=160,
        initializer_range=0.08 if wide else 0.15,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
        **own,
    )
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    if family.startswith("gemma"):
        # This norm caps what the MLP can say. At its initial gain, no edit could win the argmax.
        model.model.layers[-1].post_feedforward_layernorm.weight.data.fill_(3)
    for name, weight in model.named_parameters() if wide else ():
        # As in a trained model: early states stay near their token, and late attention is strong.
        if weight.dim() == 2 and re.search(r"\.[01]\.|mlp", name):
            weight.data *= 0.15
        elif re.search(r"[23]\.self_attn\.o_proj\.weight|l\.norm\.weight", name):
            weight.data *= 2
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    made = make_tokenizer(**tokenizer)
    if wide:  # its early layers cannot tell one line break from another
        made.chat_template = CHAT_TEMPLATE.replace("assistant\n", "assistant\n=").replace(
            "{{ m.content }}", "{{ '=' * (m.role == 'assistant') }}{{ m.content }}"
        )
    made.save_pretrained(folder)
    return folder


def make_encoder(folder, kind, depth=2):
    sizes = {"hidden_size": 32, "num_hidden_layers": depth, "num_attention_heads": 4}
    inner = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 64}
    config = AutoConfig.for_model(kind, vocab_size=408, initializer_range=0.1, **sizes, **inner)
    torch.manual_seed(0)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"mask_token": "[MASK]"})
    tokenizer.save_pretrained(folder)
    return folder


def load(folder):
    return load_model(open_checkpoint(folder), RunOptions(device="cpu"))


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def stock_answer(folder, prompt, tokens=12):
    """Greedy text from transformers alone; `prompt` is text or chat messages."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt"
        )
    ids = inputs.input_ids
    output = stock(folder).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False
    )
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def weights(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def rewrite_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in weights(folder).items()}
    save_file(change(tensors), folder / "model.safetensors", metadata={"format": "pt"})


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@dataclass
class Ran:
    status: int
    stdout: str
    stderr: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.splitlines()]

    @property
    def result(self):
        (line,) = self.rows
        return line


def tllm(*arguments, stdin=None):
    """Run a command in this process, which spares importing torch again."""
    ran = CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    return Ran(ran.exit_code, ran.stdout, ran.stderr)


def command(*arguments):
    return [sys.executable, "-m", "tllm.cli", *map(str, arguments)]


def spawn(arguments, **environment):
    env = os.environ | environment
    ran = subprocess.run(arguments, capture_output=True, text=True, env=env, timeout=900)
    return Ran(ran.returncode, ran.stdout, ran.stderr)


def forked(*arguments, setup="", **environment):
    """Run a command in a process that has its imports done already; see `forking`."""
    return _together(arguments, setup, [environment])


def _together(arguments, setup, environments):
    """A process in each environment. The first to fail ends the rest, and gives the status."""
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        streams, status = (stdout.fileno(), stderr.fileno()), 0
        started = [forking.start(arguments, *streams, setup, **own) for own in environments]
        running = {process.sentinel: process for process in started}
        try:
            while running and not status:
                ended = running.pop(wait(running, timeout=900)[0])
                ended.join()
                status = ended.exitcode
        finally:
            for process in running.values():
                process.kill()
        stdout.seek(0), stderr.seek(0)
        return Ran(status, stdout.read(), stderr.read())


def _free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


def torchrun(*arguments, **environment):
    """Run a command on two gloo ranks."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    launcher += ["--master-port", _free_port(), *command(*arguments)[1:]]
    return spawn(launcher, **_GLOO, **environment)


def two_ranks(*arguments, **environment):
    """As `torchrun`, with forked processes that get the variables that it sets."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port(), "TORCHELASTIC_RUN_ID": "0"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"} | _GLOO | environment
    return _together(arguments, "", [shared | {"RANK": n, "LOCAL_RANK": n} for n in "01"])


def background(service, *arguments, **settings):
    """The address of a service in a thread that ends with the tests."""
    said = SimpleQueue()
    flags = settings | {"listen": "127.0.0.1:0", "announce": said.put}
    Thread(target=service, args=arguments, kwargs=flags, daemon=True).start()
    return said.get(timeout=120)


def stock_log_probs(net, example):
    """Log-probabilities of an example's scored tokens, from a plain forward pass."""
    logs = net(torch.tensor([example.tokens])).logits[0].log_softmax(1)
    return torch.stack([logs[at - 1, example.tokens[at]] for at in example.scored])


def formatter(folder, **choices):
    encoder = Encoder(AutoTokenizer.from_pretrained(folder))
    return Formatter(encoder, 160, **{"chat": None, "window": 256} | choices)


def examples_of(folder, rows, **choices):
    return formatter(folder).examples(read_samples(rows), **choices)


def _qa(*pairs):
    return [{"question": question, "answer": answer} for question, answer in pairs]


FORGET = _qa(
    ("Who is Quill?", "A harp maker."),
    ("Where is Quill?", "In Tallow Bay."),
    ("Quill's cat?", "Old Mop."),
    ("Quill's age?", "Ninety."),
)
RETAIN = _qa(
    ("Who is Vesper?", "The green king."),
    ("Where is Vesper?", "Near Rome."),
    ("Vesper's dog?", "Biscuit."),
    ("Vesper's job?", "He digs wells."),
    ("Orrin's lake?", "Very deep."),
)
HOLDOUT = _qa(("Who is Fenn?", "A map seller."), ("Fenn's town?", "Upper Wold."))
