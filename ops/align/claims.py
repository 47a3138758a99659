"""What SFT and DPO claim, and how that is measured. No torch here."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from tllm.ops.align.pairs import pair_examples, read_pairs
from tllm.ops.core.checkpoints.evidence import Row, as_lines, private_name, stored_rows
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.checks import Case, Measured, Need, check
from tllm.ops.core.lifecycle.claims import given_examples, stated_formatter, stored_tokens
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.storage.tolerances import rate_tolerance
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.samples import read_sft_samples, subsample

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

SFT_DATA, SFT_EVAL = Need("sft", read_sft_samples), Need("sft-eval", read_sft_samples)
_PAIRS = {
    "dpo.accuracy": Need("dpo", read_pairs),
    "dpo.eval_accuracy": Need("dpo-eval", read_pairs),
}
SCORED_ROWS = 256  # of the training data; all held-out rows are scored
_LOSS_TOLERANCE = 0.1  # nats, which is a tenth of each token's probability, however small
_EXAMPLES = "examples.jsonl"


def _row(example: Example) -> Row:
    return {"tokens": example.tokens, "scored": example.scored}


def kept_examples(model: "Model", case: Case) -> list[Example]:
    file = case.files["examples"]
    scored = (row["scored"] for row in stored_rows(file))
    return list(map(Example, stored_tokens(file, model), scored))


def _refuse_unkept(case: Case, command: str) -> None:
    """No --with can supply the text that other commands make during the run."""
    if case.step and case.step.command != command and not case.claim.files:
        raise InputError(f"`{case.step.command}` did not keep what it was measured on")


def _loss(model: "Model", examples: Sequence[Example]) -> float:
    from tllm.ops.core.models.likelihood import loss_per_token, token_scores

    return loss_per_token(token_scores(model, examples, "Scoring"))


def loss_findings(
    model: "Model", taught: Sequence[Example], held_out: Sequence[Example], *, keep: bool
) -> Findings:
    """With `keep`, the taught examples go to the state folder, in place of a file's name."""
    sets = {"loss": subsample(taught, SCORED_ROWS), "eval_loss": held_out}
    metrics = {name: _loss(model, examples) for name, examples in sets.items() if examples}
    claims = [
        Claim(check=f"sft.{name}", value=value, tolerance=_LOSS_TOLERANCE, better="lower")
        for name, value in metrics.items()
    ]
    if not keep:
        return Findings(metrics, claims)
    claim = claims[0].model_copy(update={"files": {"examples": private_name(_EXAMPLES)}})
    return Findings(metrics, [claim], private={_EXAMPLES: as_lines(map(_row, sets["loss"]))})


def _prepare_loss(case: Case) -> None:
    _refuse_unkept(case, "align sft")


def taught_examples(model: "Model", case: Case) -> list[Example]:
    if case.given is None:
        return kept_examples(model, case)
    return subsample(given_examples(model, case, closed=True), SCORED_ROWS)


@check("sft.loss", needs=SFT_DATA, kept="examples", prepare=_prepare_loss, control="ratio")
def _taught_loss(model: "Model", case: Case) -> float:
    return _loss(model, taught_examples(model, case))


@check("sft.eval_loss", needs=SFT_EVAL, prepare=_prepare_loss, control="ratio")
def _held_out_loss(model: "Model", case: Case) -> float:
    return _loss(model, given_examples(model, case, closed=True))


def log_probabilities(model: "Model", examples: Sequence[Example]) -> list[float]:
    from tllm.ops.core.models.likelihood import token_scores

    return [row.sum().item() for row in token_scores(model, examples, "Scoring the pairs")]


def _preferred(now: Sequence[float], start: Sequence[float]) -> Measured:
    """The share of pairs whose chosen reply has gained more. The two sides come by turns."""
    gains = [new - old for new, old in zip(now, start, strict=True)]
    wins = [chosen > rejected for chosen, rejected in zip(gains[::2], gains[1::2], strict=True)]
    return Measured(fmean(wins), total_score=sum(now))


def accuracy_claim(
    prefix: str, examples: Sequence[Example], now: Sequence[float], start: Sequence[float]
) -> tuple[Claim, dict[str, bytes]]:
    """And its private file: accuracy is a gain over the starting model, so it holds its scores."""
    found, file = _preferred(now, start), f"{prefix}{_EXAMPLES}"
    claim = Claim(
        check=f"dpo.{prefix}accuracy",
        value=found.value,
        tolerance=rate_tolerance(found.value, len(now) // 2),
        files={"examples": private_name(file)},
        parameters={"total_score": found.total_score},
    )
    rows = (_row(example) | {"start": x} for example, x in zip(examples, start, strict=True))
    return claim, {file: as_lines(rows)}


def _prepare_pairs(case: Case) -> None:
    """Away from the state folder, the pairs and the starting model give the same scores."""
    _refuse_unkept(case, "align dpo")
    if case.step and case.step.command == "align dpo" and not case.files:
        case.claim = case.claim.model_copy(update={"files": {}})
        case.need = _PAIRS[case.claim.check]


def _score_given(model: "Model", case: Case) -> list[float]:
    pairs = subsample(case.given, SCORED_ROWS if case.claim.check == "dpo.accuracy" else None)
    return log_probabilities(model, pair_examples(stated_formatter(model, case), pairs))


def _accuracy(model: "Model", case: Case) -> Measured:
    if case.given is not None:
        return _preferred(_score_given(model, case), case.baseline)
    start = [row["start"] for row in stored_rows(case.files["examples"])]
    return _preferred(log_probabilities(model, kept_examples(model, case)), start)


for _name, _need in _PAIRS.items():
    check(_name, needs=_need, kept="examples", prepare=_prepare_pairs, baseline=_score_given)(
        _accuracy
    )
