"""Profiles as a llama.cpp control vector. No torch here."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.operation import planned
from tllm.ops.core.lifecycle.outputs import publish_file
from tllm.ops.core.results import Result
from tllm.ops.core.storage.publishing import OutputFile
from tllm.ops.steer.profiles import Profile, by_layer

_ARCHITECTURE = "controlvector"
_WRITER = "tllm steer export"
# llama.cpp's names, where they are not transformers'. It has no OPT or GPT-J.
_HINTS = {"mistral": "llama", "gpt_neox": "gptneox", "phi": "phi2", "gemma3_text": "gemma3"}


def is_control_vector(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(4096)
    return head.startswith(b"GGUF") and _WRITER.encode() in head


def export(profiles: Sequence[Profile], file: OutputFile, *, dry_run: bool) -> Result:
    gguf, model = import_extra("gguf", "gguf"), profiles[0].model
    if other := next((p for p in profiles if p.model.weights != model.weights), None):
        raise InputError(f"{profiles[0].path} and {other.path} were fitted on different models.")
    if model.model_type in {"opt", "gptj"}:
        raise InputError(f"llama.cpp does not run {model.model_type} models. Use `steer bake`.")
    shifts = by_layer([direction for profile in profiles for direction in profile.directions])
    if 0 in shifts:
        raise InputError("llama.cpp cannot steer after block 0. Fit again with a higher --layer.")
    details = {"model": model.name, "steered_layers": sorted(shifts)}
    if dry_run:
        return planned(out=str(file.path), **details)
    with TemporaryDirectory() as scratch:
        writer = gguf.GGUFWriter(path := Path(scratch, "vector.gguf"), _ARCHITECTURE)
        writer.add_description(_WRITER)
        hint = _HINTS.get(model.model_type, model.model_type)
        writer.add_string(f"{_ARCHITECTURE}.model_hint", hint)
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", model.depth)
        for layer, shift in sorted(shifts.items()):
            writer.add_tensor(f"direction.{layer}", shift)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return publish_file(file, path.read_bytes(), {"layers": len(shifts)}, details)
