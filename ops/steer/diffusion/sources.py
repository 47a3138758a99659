"""Find a diffusers pipeline's files, and check them without loading it. No torch here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tllm.ops.core.checkpoints.files import local_folder
from tllm.ops.core.checkpoints.tensor_files import content_hash, read_header
from tllm.ops.core.errors import InputError
from tllm.ops.core.settings import Place
from tllm.ops.core.storage import cache, hub
from tllm.ops.core.storage.lineage import read_json

_INDEX = "model_index.json"
_DENOISERS = ("unet", "transformer")
_WEIGHTS = ("*diffusion_pytorch_model", "*/model")  # and not their fp16 or EMA variants
_FILES = (
    "*.json",
    "*.txt",
    "*.model",
    *(f"{w}{end}.safetensors" for w in _WEIGHTS for end in ("", "-*")),
)


@dataclass(frozen=True)
class PipelineFiles:
    """A pipeline, or for an anchor perhaps only its denoiser."""

    name: str
    folder: Path
    index: dict[str, Any]  # empty for a lone denoiser

    @property
    def denoiser(self) -> str:
        return next((part for part in _DENOISERS if part in self.index), "unet")

    def part(self, name: str) -> Path:
        """Early pipelines keep every part in one folder."""
        return self.folder / name if (self.folder / name).is_dir() else self.folder

    def weights_hash(self, part: str) -> str:
        files = sorted(self.part(part).glob("*.safetensors"))
        plain = [file for file in files if file.name.count(".") == 1]
        if not plain:
            raise InputError(
                f"{self.name}: its {part} has no safetensors weights, and tllm loads no pickles."
            )
        return cache.digest([content_hash(read_header(file)) for file in plain])

    @property
    def text_encoders(self) -> list[str]:
        return [k for k, v in self.index.items() if k.startswith("text_encoder") and v and v[0]]


def _find(name: str) -> Path:
    if folder := local_folder(name):
        return folder
    cached = hub.cached_model(name)
    try:
        return hub.download_model(name, lambda *_: None, _FILES)
    except Exception:
        if cached is None:
            raise
        return cached  # offline; what it lacks is named later


def open_source(reference: Place, *, whole: bool) -> PipelineFiles:
    folder = _find(name := str(reference))
    if (folder / _INDEX).exists():
        source = PipelineFiles(name, folder, read_json(folder / _INDEX))
        if not any(part in source.index for part in _DENOISERS):
            raise InputError(f"{name}: the pipeline has no unet or transformer to mix.")
        if not isinstance(source.index.get("_class_name"), str) or any(folder.glob("*/*.py")):
            raise InputError(f"{name}: the pipeline has code of its own, which tllm does not run.")
        return source
    config = folder / "config.json"
    if whole or not config.exists() or "_class_name" not in read_json(config):
        raise InputError(f"{name} is not a diffusers pipeline: it has no {_INDEX}.")
    return PipelineFiles(name, folder, {})
