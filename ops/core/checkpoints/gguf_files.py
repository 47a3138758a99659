"""A GGUF file as a checkpoint that can be read and not changed. No torch here until it is used."""

import atexit
import json
import shutil
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from tllm.ops.core.checkpoints.files import Checkpoint, ModelFiles, is_gguf, open_checkpoint
from tllm.ops.core.checkpoints.tensor_files import FLOAT_TYPES, StoredTensor
from tllm.ops.core.errors import InputError, first_line, import_extra
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import Lineage

ROPE_FACTORS = "rope_freqs.weight"  # Llama 3 divides its rotary frequencies by these

# transformers takes a default for any setting that it does not look up, such as GPT-2's context
# and Qwen3's head size. So tllm reads the config itself, and only for these architectures.
_ROTARY = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_GPT2 = {
    "block_count": "n_layer",
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
_SETTINGS = {"gpt2": _GPT2, "llama": _ROTARY, "qwen2": _ROTARY, "qwen3": _ROTARY}
# llama.cpp also ends a reply at these, whichever token the file names.
_ENDS = {"<|endoftext|>", "<|im_end|>", "<|end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"}
_INSTEAD = "Serve it with llama.cpp and use `tllm audit --endpoint`, or give the original folder."


@dataclass(frozen=True, kw_only=True)
class GgufFile(Checkpoint):
    """`folder` is the file, and `base_folder` is a temporary one with the config that it states.

    Its tensors have llama.cpp's names and types.
    """

    format: str  # such as Q4_K_M

    @property
    def kind(self) -> str:
        return "gguf"

    @property
    def is_quantized(self) -> bool:
        return any(tensor.dtype not in FLOAT_TYPES for tensor in self.tensors.values())

    @property
    def dtype(self) -> str:
        """One that holds its values exactly."""
        return "float32" if self.is_quantized else super().dtype

    @cached_property
    def tokenizer(self) -> Any:
        from tllm.ops.core.checkpoints.gguf_tokenizer import read_tokenizer

        return read_tokenizer(self.folder)

    @cached_property
    def by_parameter(self) -> dict[str, StoredTensor]:
        """Each parameter's tensor. Refuses a file with more or fewer, as transformers would not."""
        from tllm.ops.core.checkpoints.structure import build_skeleton

        gguf, path, shape = import_extra("gguf", "gguf"), self.folder, self.architecture
        own = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == shape.model_type)
        names, left = gguf.get_tensor_name_map(own, shape.depth), dict(self.tensors)
        net, found = build_skeleton(self.base_folder / "config.json", str(path)), {}
        for name, parameter in net.named_parameters():
            stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if stored not in left:
                raise InputError(f"{path}: it has no tensor {stored}. {_INSTEAD}")
            found[name], wanted = left.pop(stored), tuple(parameter.shape)
            is_flipped = shape.transposed and stored.startswith("blk.")
            if found[name].shape != (wanted[::-1] if is_flipped else wanted):
                raise InputError(f"{path}: {stored} does not fit its settings. Convert it again.")
        if unused := sorted(left.keys() - {ROPE_FACTORS}):
            raise InputError(f"{path}: tllm has no place for its tensor {unused[0]}. {_INSTEAD}")
        return found


def open_to_read(
    reference: Place, base: str | None = None, *, encoders: bool = False
) -> Checkpoint:
    """As `open_checkpoint`, for a command that changes no weights and so takes a GGUF file too."""
    if not is_gguf(reference):
        return open_checkpoint(reference, base, encoders=encoders)
    if base is not None:
        raise InputError(f"--base is for a patch or an adapter, but {reference} is a GGUF file.")
    path = Path(reference).expanduser().absolute()  # the hub cache's links lead to nameless blobs
    stated, tensors = _read_header(path)
    _refuse_other_kinds(path, stated, tensors)
    try:
        config = _config(path, stated, tensors)
    except KeyError as error:
        raise InputError(f"{path}: it lacks {error.args[0]}. Convert it again.") from error
    scratch = Path(mkdtemp(prefix="tllm-gguf-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    (scratch / "config.json").write_text(json.dumps(config))
    name = _format(stated, tensors)
    return GgufFile(path, scratch, None, config, tensors, Lineage(), path, format=name)


def refuse_second_rounding(files: ModelFiles) -> None:
    if isinstance(files, GgufFile) and files.is_quantized:
        raise InputError(f"{files.folder} is quantised already ({files.format}). Drop --quantize.")


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    gguf = import_extra("gguf", "gguf")
    try:
        with path.open("rb") as file:
            if (start := file.read(8)) == b"version ":
                raise InputError(f"{path}: a Git LFS pointer, not weights. Run `git lfs pull`.")
        if not start.startswith(b"GGUF"):
            raise InputError(f"{path}: not a GGUF file. Download or convert it again.")
        reader = gguf.GGUFReader(path)
        wanted = (field for field in reader.fields.values() if not field.name.endswith("merges"))
        stated = {field.name: field.contents() for field in wanted}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(
            f"{path}: truncated or damaged, or too new for the gguf package ({first_line(error)}). "
            "Download or convert it again."
        ) from error
    return stated, {
        t.name: StoredTensor(
            path, t.tensor_type.name, tuple(t.shape.tolist()[::-1]), t.data_offset, t.n_bytes
        )
        for t in reader.tensors
    }


def _refuse_other_kinds(
    path: Path, stated: dict[str, Any], tensors: dict[str, StoredTensor]
) -> None:
    architecture = str(stated.get("general.architecture"))
    if (parts := stated.get("split.count", 1)) not in (0, 1):
        raise InputError(
            f"{path} is one of {parts} parts. Join them with `llama-gguf-split --merge`."
        )
    if architecture == "controlvector":
        raise InputError(f"{path} is a control vector, not a model. Give the model's own file.")
    if stated.get("general.type") == "adapter":
        raise InputError(
            f"{path} is a LoRA adapter, not a model. Merge it with `llama-export-lora`."
        )
    if architecture not in _SETTINGS:
        raise InputError(
            f"{path}: its architecture is {architecture!r}, and of GGUF files tllm reads only "
            f"{', '.join(_SETTINGS)}. {_INSTEAD}"
        )
    if not tensors:
        raise InputError(f"{path}: it holds no weights. Give the model's own file.")


def _config(path: Path, stated: dict[str, Any], tensors: dict[str, StoredTensor]) -> dict[str, Any]:
    kind = stated["general.architecture"]
    config = {name: stated[f"{kind}.{key}"] for key, name in _SETTINGS[kind].items()}
    if odd := [name for name, x in config.items() if not isinstance(x, int | float) or x <= 0]:
        raise InputError(f"{path}: its {odd[0]} is not one positive number. {_INSTEAD}")
    if _SETTINGS[kind] is _ROTARY:
        config |= _attention(path, stated, kind, config)
    named = (stated.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom"))
    spelt = (at for at, token in enumerate(stated["tokenizer.ggml.tokens"]) if token in _ENDS)
    return config | {
        "model_type": kind,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "bos_token_id": stated.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": [end for end in dict.fromkeys([*named, *spelt]) if end is not None] or None,
    }


def _attention(
    path: Path, stated: dict[str, Any], kind: str, config: dict[str, Any]
) -> dict[str, Any]:
    own = {key.removeprefix(f"{kind}."): value for key, value in stated.items()}
    heads = config["num_attention_heads"]
    size = own.get("attention.key_length", config["hidden_size"] // heads)
    lacking = {
        "experts": own.get("expert_count"),
        "scaled rotary positions": own.get("rope.scaling.type", "none") != "none"
        or own.get("rope.scale_linear", 1) != 1,
        "partly rotary positions": own.get("rope.dimension_count", size) != size,
    }
    for feature in filter(lacking.get, lacking):
        raise InputError(f"{path}: tllm does not read GGUF files with {feature}. {_INSTEAD}")
    return {
        "head_dim": size,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "rope_parameters": {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 1e4)},
    }


def _format(stated: dict[str, Any], tensors: dict[str, StoredTensor]) -> str:
    """As llama-quantize names it, or else the type of most matrices."""
    known = {kind.value: kind.name for kind in import_extra("gguf", "gguf").LlamaFileType}
    if name := known.get(stated.get("general.file_type")):
        return str(name.partition("_")[2])
    return Counter(t.dtype for t in tensors.values() if len(t.shape) > 1).most_common(1)[0][0]
