"""The two sets, whether given or drawn, and the folder that keeps drawn ones. No torch here."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tllm.ops.core import ranks
from tllm.ops.core.checkpoints.evidence import Row, as_lines
from tllm.ops.core.errors import InputError
from tllm.ops.core.keeping.lessons import quoting
from tllm.ops.core.progress import log
from tllm.ops.core.reading import ReadOptions, reading
from tllm.ops.core.storage import provenance, state
from tllm.ops.core.storage.lineage import Stored, read_stored
from tllm.ops.core.storage.publishing import rejected_place, replace_files
from tllm.ops.core.text.samples import Sample, read_sft_samples, subsample
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.unlearn.claims import FORGET, RETAIN
from tllm.ops.unlearn.request import Request
from tllm.ops.unlearn.subjects.drawn import Drawn, RecallProbe
from tllm.ops.unlearn.subjects.names import NamedSubject

PROBE_METRICS = (
    "probes_recalled",
    "reworded_recalled",
    "reversed_recalled",
    "cloze_recalled",
    "neighbors_kept",
)
_VERSION, _INDEX = 1, "sets.json"
_MOST_TAUGHT = 1024  # rows of earlier fine-tunes


class SetsIndex(Stored):
    format_version: int = _VERSION
    request: str
    subjects: list[NamedSubject]
    probes: list[RecallProbe]


@dataclass(frozen=True)
class Sets:
    forget: list[Sample]
    retain: list[Sample]
    subjects: Sequence[NamedSubject] = ()
    probes: Sequence[RecallProbe] = ()
    folder: Path | None = None

    def mentions(self, text: str) -> bool:
        return any(subject.is_in(text) for subject in self.subjects)

    def details(self) -> dict[str, Any]:
        found = {"sets": self.folder and str(self.folder), "probes": len(self.probes)}
        return {name: value for name, value in found.items() if value}


def _as_row(sample: Sample) -> Row:
    if not sample.messages:
        return {"prompt": sample.lead, "gt": sample.text} if sample.lead else {"text": sample.text}
    if not sample.without_reply().is_one_prompt or len(sample.messages[-1]) > 2:
        return {"messages": list(map(dict, sample.messages)), **sample.arguments}
    names = ("prompt", "completion") if sample.verbatim else ("question", "answer")
    return dict(zip(names, (sample.question, sample.answer), strict=True))


def _draw(request: Request, job: TrainingJob, taught: Callable[[], list[Sample]]) -> Drawn:
    if ranks.world_size() > 1:
        raise InputError(
            "The sets are drawn by one process. First run with --dry-run --sets FOLDER and "
            "without torchrun, and then give the same --sets."
        )
    from tllm.ops.core.models.loading import load_model  # torch takes seconds to import
    from tllm.ops.unlearn.subjects.drawing import draw
    from tllm.ops.unlearn.subjects.speaker import Speaker

    log.info("Drawing the sets out of the model.")
    seed = job.options.seed
    speaker = Speaker(load_model(job.checkpoint, job.options), job.settings.chat, seed)
    drawn = draw(speaker, request.names, request.forget, seed)
    del speaker
    gc.collect()
    with provenance.recording(), reading(ReadOptions()):
        own = read_sft_samples(drawn.retain) if drawn.retain else []
    unfit = set(quoting(own, request.forget))
    kept = [row for at, row in enumerate(own) if at not in unfit]
    others = request.retain or subsample([*{p.whole: p for p in taught()}.values()], _MOST_TAUGHT)
    mentions = Sets([], [], drawn.subjects).mentions
    return replace(
        drawn,
        forget=[*map(_as_row, request.forget), *drawn.forget] if request.names else [],
        retain=[_as_row(row) for row in (*others, *kept) if not mentions(row.whole)],
    )


def _write(folder: Path, index: SetsIndex, drawn: Drawn) -> None:
    files = {"forget.jsonl": as_lines(drawn.forget), "retain.jsonl": as_lines(drawn.retain)}
    files[_INDEX] = f"{index.model_dump_json(indent=2)}\n".encode()
    try:
        replace_files({folder / name: text for name, text in files.items() if text}, private=True)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Give another --sets.") from error


def _folder(request: Request, job: TrainingJob) -> Path:
    """The owner's, or else one in the state folder, where an audit finds the sets again."""
    if (folder := request.folder) is None:
        run = (job.checkpoint.weights_hash, job.options.seed, job.settings.chat)
        return state.entry("sets", request.digest, *run)
    places = (job.out.path, rejected_place(job.out.path), job.checkpoint.folder)
    if any(folder.is_relative_to(place) for place in places):
        raise InputError("--sets lies inside a checkpoint, and would be published with it.")
    if (
        folder.exists()
        and not (folder / _INDEX).exists()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise InputError(f"--sets {folder} holds something else. Give a new or an empty folder.")
    return folder


def gather(request: Request, job: TrainingJob, taught: Callable[[], list[Sample]]) -> Sets:
    """`taught` gives the other rows of earlier fine-tunes, which stand in for --retain."""
    if request.retain and not request.names:
        return Sets(request.forget, request.retain)
    folder = _folder(request, job)
    sources: list[Any] = [folder / "forget.jsonl", folder / "retain.jsonl"]
    if is_kept := (folder / _INDEX).exists():
        index = read_stored(folder / _INDEX, SetsIndex, _VERSION)
        if index.request != request.digest:
            raise InputError(
                f"The sets in {folder} were drawn for another --about, --forget or --retain. Give "
                "the same ones, or a new folder."
            )
        log.info(f"Using the sets in {folder}.")
    else:
        drawn = _draw(request, job, taught)
        if not drawn.retain or (request.names and not drawn.forget):
            raise InputError("The model said nothing of use. Give --forget and --retain.")
        index = SetsIndex(request=request.digest, subjects=drawn.subjects, probes=drawn.probes)
        if is_kept := bool(request.folder or not job.options.dry_run):
            if request.folder is None:
                state.make_folder(folder)
            _write(folder, index, drawn)
        else:
            sources = [drawn.forget, drawn.retain]
    with reading(ReadOptions()):  # --column and the like are for the owner's files
        forget = FORGET.take(sources[0]) if request.names else request.forget
        retain = RETAIN.take(sources[1])
    return Sets(forget, retain, index.subjects, index.probes, folder if is_kept else None)
