"""The tokenizer and the chat template that a GGUF file describes."""

from pathlib import Path
from typing import Any

from tokenizers import normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import (
    GGUF_PRE_TOKENIZER_SPLITS,
    convert_gguf_tokenizer,
    get_gguf_tokenizer,
)

from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.progress import warn

# What llama.cpp does for a `tokenizer.ggml.pre`, where transformers does not.
_AS_GPT2 = {"gpt-2", "phi-2", "mpt", "olmo", "jais"}
_SINGLE_DIGITS = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"}
# These take a word that is in the vocabulary whole, and add BOS unless the file says not to.
_WHOLE_WORDS = {"llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral"}
_SPACE = "\u2581"


def _split_as_llama_cpp(backend: Any, name: str | None, path: Path) -> None:
    backend.model.ignore_merges = name in _WHOLE_WORDS
    if name in _SINGLE_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    elif name not in _AS_GPT2 and name not in GGUF_PRE_TOKENIZER_SPLITS:
        warn(
            f"{path.name} splits text in a way that tllm does not know ({name}), so its tokens "
            "may differ from llama.cpp's."
        )


def read_tokenizer(path: Path) -> Any:
    try:
        architecture, stated, settings = get_gguf_tokenizer(str(path))
        backend, _ = convert_gguf_tokenizer(architecture, stated)
    except Exception as error:
        raise InputError(f"{path}: its tokenizer does not load ({first_line(error)}).") from error
    name = stated.get("pre_tokenizer_type")
    if stated["tokenizer_type"] == "gpt2":
        _split_as_llama_cpp(backend, name, path)
    elif stated["tokenizer_type"] == "llama":  # llama.cpp adds a space even before another
        lead = [normalizers.Prepend(_SPACE)] * stated.get("add_prefix_space", True)
        backend.normalizer = normalizers.Sequence([*lead, normalizers.Replace(" ", _SPACE)])
        backend.pre_tokenizer = None
    backend.post_processor = None
    if settings.get("add_bos_token", name in _WHOLE_WORDS) and (start := settings["bos_token"]):
        backend.post_processor = processors.TemplateProcessing(
            single=[start, "$A"], special_tokens=[(start, stated["bos_token_id"])]
        )
    kept = ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{k: settings.get(k) for k in kept})
