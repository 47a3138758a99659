"""The Hugging Face hub: names to local folders and rows, with a timeout on first contact."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import parse_qsl, unquote

from tllm.ops.core.errors import InputError, RunError, TllmError, first_line
from tllm.ops.core.progress import log
from tllm.ops.core.storage import text_files

TIMEOUT_SECONDS = 12.0
# What travels with the weights. A list of what to keep, so that stray private files stay behind.
COMPANION_FILES = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "*tokenizer*",
    "*vocab*.json",
    "vocab.*",
    "tekken*.json",
    "*.tiktoken",
    "*.model",
    "*.spm",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "bpe.codes",
    "dict.txt",
    "byte_maps.json",
    "emoji.json",
    "normalizer.json",
    "word_pronunciation.json",
    "word_shape.json",
    "README.md",
    "LICEN[CS]E*",
    "NOTICE*",
    "USE_POLICY*",
)
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", "adapter_*")
_OWN_FILES = ("tllm*", "patch.safetensors")
_MODEL_FILES = COMPANION_FILES + _WEIGHT_FILES + _OWN_FILES
_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")
_DATASET = re.compile(
    r"(?P<name>[\w.-]+(/[\w.-]+)?)(@(?P<revision>refs/(pr|convert)/\w+|[^/]+))?(/(?P<file>.+))?/?"
)


def is_hub_name(reference: str) -> bool:
    """False for what can only be a mistyped path, such as out/typo when out/ exists."""
    return bool(_NAME.fullmatch(reference)) and not Path(re.split("[/@]", reference)[0]).exists()


def cached_model(reference: str) -> Path | None:
    """The folder of an earlier download of `name` or `name@revision`, without the network.

    A branch or a tag can move, so only the hub knows what it names now.
    """
    from huggingface_hub import constants, try_to_load_from_cache

    name, _, revision = reference.partition("@")
    if revision and not re.fullmatch("[0-9a-f]{40}", revision) and not constants.HF_HUB_OFFLINE:
        return None
    for marker in ("config.json", "adapter_config.json", "tllm-patch.json", "model_index.json"):
        try:
            found = try_to_load_from_cache(name, marker, revision=revision or None)
        except ValueError:
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None


def cached_models() -> list[Path]:
    """The folder of every model that has been downloaded."""
    from huggingface_hub import constants

    return sorted(Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*/"))


def download_model(
    reference: str,
    check_config: Callable[[Path, str], object],
    patterns: Sequence[str] = _MODEL_FILES,
) -> Path:
    """Fetch the safetensors weights and their companions, and never a pickle."""
    from huggingface_hub import HfApi, hf_hub_download

    name, _, revision = reference.partition("@")
    with _explaining(reference):
        listing = HfApi().model_info(name, revision=revision or "main", timeout=_timeout())
    files = [file.rfilename for file in listing.siblings or ()]
    if not any(file.endswith(".safetensors") for file in files):
        raise InputError(f"{reference} has no safetensors weights, and tllm does not load pickles.")
    wanted = [f for f in files if any(fnmatch(f, p) for p in patterns) and not f.endswith(".bin")]
    if not wanted:
        raise InputError(f"{reference} has no files of a model that this command reads.")
    first, *rest = sorted(wanted, key=_download_order)
    # Not snapshot_download: it keeps no order, makes Ctrl-C wait for the weights, and returns a
    # missing folder where a mirror lists one commit and serves another.
    with _explaining(reference):
        path = Path(hf_hub_download(name, first, revision=revision or None))
        folder = path.parents[first.count("/")]  # named after its commit
        if first == "config.json":  # refuse an unusable model before its gigabytes arrive
            check_config(path, reference)
        log.info(f"Downloading {reference}.")
        for file in rest:
            hf_hub_download(name, file, revision=folder.name)
        return folder


def _download_order(file: str) -> tuple[bool, bool, bool]:
    """The model's weights come last, so an interrupted download is never taken for a whole one."""
    return file != "config.json", file.endswith(".safetensors"), "/" not in file


@dataclass(frozen=True)
class Dataset:
    """hf://owner/name[@revision][/file]?config=C&split=S&rows=N"""

    url: str
    name: str
    revision: str | None
    file: str | None
    config: str | None
    split: str
    rows: int | None


def parse_dataset(url: str) -> Dataset:
    path, _, query = url.removeprefix("hf://").removeprefix("datasets/").partition("?")
    found, given = _DATASET.fullmatch(path), dict(parse_qsl(query, keep_blank_values=True))
    known = {"rows", "revision"} | (set() if found and found["file"] else {"config", "split"})
    if not found or given.keys() - known or not given.get("rows", "1").isdecimal():
        raise InputError(
            f"{url}: write hf://owner/name?config=NAME&split=NAME&rows=COUNT, or "
            "hf://owner/name/path/file.jsonl. Either name may end in @revision."
        )
    return Dataset(
        url,
        found["name"],
        unquote(found["revision"] or given.get("revision", "")) or None,
        found["file"] and unquote(found["file"]),
        given.get("config"),
        given.get("split", "train"),
        int(given["rows"]) if "rows" in given else None,
    )


def dataset_file(place: Dataset) -> bytes:
    """Its content, leaving no copy on disk."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    file = str(place.file)
    where: dict[str, Any] = {"repo_type": "dataset", "revision": place.revision}
    with _explaining(place.url), TemporaryDirectory() as cache:
        found = get_hf_file_metadata(hf_hub_url(place.name, file, **where), timeout=_timeout())
        if (found.size or 0) > text_files.MAX_FILE_BYTES:
            raise text_files.too_large(place.url)
        return text_files.read_bytes(hf_hub_download(place.name, file, cache_dir=cache, **where))


def dataset_rows(place: Dataset) -> Iterator[dict[str, Any]]:
    """Stream a split, leaving no copy on disk."""
    from huggingface_hub import HfApi

    with _explaining(place.url):
        HfApi().dataset_info(place.name, revision=place.revision, timeout=_timeout())
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        size = 0
        rows = datasets.load_dataset(
            place.name, place.config, split=place.split, revision=place.revision, streaming=True
        )
        for row in rows if place.rows is None else rows.take(place.rows):
            size += len(str(row))
            if size > text_files.MAX_FILE_BYTES:
                raise text_files.too_large(place.url)
            yield row


def _timeout() -> Any:
    """For a first request, which must be one that the client does not retry for minutes."""
    from httpx2 import Timeout

    return Timeout(TIMEOUT_SECONDS, connect=TIMEOUT_SECONDS / 3)  # for each of a host's addresses


@contextmanager
def _explaining(reference: str) -> Iterator[None]:
    try:
        yield
    except TllmError:
        raise
    except Exception as error:
        raise _explained(reference, error) from error


def _explained(reference: str, error: Exception) -> TllmError:
    from huggingface_hub import errors

    # The client wraps the hub's answer in an error about its own cache.
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{reference} is gated. Accept its terms on its page at the hub, and set HF_TOKEN to a "
            "token of that account."
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return RunError(
            f"{reference}: the hub's rate limit was reached. Try again in a few minutes. Requests "
            "with an HF_TOKEN get a higher limit."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{reference}: it has no such revision. Check what follows the @.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return InputError(f"{reference}: it has no such file. Check the path.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return InputError(f"{reference}: not on this machine, and HF_HUB_OFFLINE is set.")
    if status in {401, 403, 404}:
        return InputError(
            f"{reference}: no such path, and the hub has nothing of that name open to you. "
            "Check the spelling; for a private one, set HF_TOKEN."
        )
    if isinstance(error, ValueError | FileNotFoundError):
        return InputError(f"{reference}: {first_line(error)}")
    return RunError(
        f"{reference}: the hub cannot be reached ({first_line(error)}). Check the connection, give "
        "a local path, or set HF_HUB_OFFLINE=1 to use an earlier download."
    )
