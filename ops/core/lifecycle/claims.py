"""The claim that several families make, and what their checks share. No torch here."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.checkpoints.evidence import stored_rows
from tllm.ops.core.data.records import read_texts
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.checks import Case, Need, check
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.text.windows import EVALUATED_WINDOWS, Windows, reported, windows

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

TEXT = Need("text", read_texts, shared=True)
_PERPLEXITY, _TOLERANCE = "perplexity_ratio", 0.05


class Worded(Protocol):
    """What it takes to word a prompt. A served model has this much of a loaded one."""

    @property
    def tokenizer(self) -> Any: ...
    @property
    def architecture(self) -> Architecture: ...


def stored_tokens(path: Path, model: Worded) -> Windows:
    found, shape = [row["tokens"] for row in stored_rows(path)], model.architecture
    if not all(
        1 < len(w) <= shape.context and 0 <= min(w) <= max(w) < shape.vocabulary for w in found
    ):
        raise InputError("its stored text does not fit this model's tokenizer")
    return found


def stated_formatter(model: Worded, case: Case) -> Formatter:
    """The one whose `settings` the step recorded."""
    encoder, stated = Encoder(model.tokenizer), case.settings
    context = model.architecture.context
    return Formatter(encoder, context, chat=stated["chat"], window=stated["window"])


def given_examples(model: Worded, case: Case, *, closed: bool = False) -> Sequence[Example]:
    """The samples of --with, worded as the step worded them. 0.1.0 also trimmed them."""
    is_trimmed = case.step is not None and case.step.wording is None
    left_out = case.left_out
    samples = [sample for at, sample in enumerate(case.given) if at not in left_out]
    samples = list(map(Sample.trimmed, samples)) if is_trimmed else samples
    return stated_formatter(model, case).examples(samples, closed=closed)


def held_out_text(model: Worded, case: Case) -> Windows:
    """What the step measured perplexity on: samples that it kept, or the user's text."""
    if case.given is None:
        return stored_tokens(case.files["text"], model)
    cut = windows(case.given, Encoder(model.tokenizer), model.architecture.context)
    claims = case.step.claims if case.step else ()
    counts = (claim.parameters["windows"] for claim in claims if "windows" in claim.parameters)
    return reported(list(islice(cut, next(counts, EVALUATED_WINDOWS))))


def perplexity_claim(ratio: float, loss_before: float, count: int, files: dict[str, str]) -> Claim:
    """`count` windows were held out, which lets an audit cut the same text in the same way."""
    return Claim(
        check=_PERPLEXITY,
        value=ratio,
        tolerance=_TOLERANCE,
        better="lower",
        files=files,
        parameters={"loss_before": loss_before, "windows": count},
    )


@check(_PERPLEXITY, needs=TEXT, kept="text", control="ratio")
def _perplexity(model: "Model", case: Case) -> float:
    from tllm.ops.core.models.scoring import mean_loss, perplexity_ratio

    loss = mean_loss(model, held_out_text(model, case))
    return perplexity_ratio(case.settings["loss_before"], loss)
