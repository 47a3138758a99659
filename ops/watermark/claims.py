"""What `watermark embed` claims, and how that is measured. No torch here."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tllm.ops.core.checkpoints.files import Checkpoint, as_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.replies import Backend
from tllm.ops.core.lifecycle.checks import Case, KeyNeed, Measured, check
from tllm.ops.core.options import RunOptions
from tllm.ops.core.ownership.suspects import ask
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.watermark.evidence import Evidence, is_hit, weigh
from tllm.ops.watermark.key import WatermarkKey
from tllm.ops.watermark.settings import ALPHA

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

_NAME, _TOLERANCE = "watermark.hit_rate", 0.3


def _marked(key: WatermarkKey, place: Place, cases: Sequence[Case], _: object) -> list[Case]:
    if not (own := [case for case in cases if case.claim.parameters.get("key_id") == key.id]):
        raise InputError(
            f"--with: no step was marked with the key {place}. To test for it anyway, run "
            "`tllm watermark verify`."
        )
    return own


KEY = KeyNeed(
    "watermark",
    lambda place: WatermarkKey.read(place)[0],
    is_one=WatermarkKey.is_one,
    cases=_marked,
)


def _evidence_from(backend: Backend, key: WatermarkKey) -> Evidence:
    return weigh(key, ask(backend, key.queries(), len(key.mark)))


def evidence_in(
    model: "Model", key: WatermarkKey, source: Checkpoint, options: RunOptions
) -> Evidence:
    from tllm.ops.core.generation.local_replies import LocalBackend

    return _evidence_from(LocalBackend(source, options, False, 64, model=model), key)


def triggered_hits(
    model: "Model", key: WatermarkKey, source: Checkpoint, options: RunOptions
) -> tuple[bool, ...]:
    from tllm.ops.core.generation.local_replies import LocalBackend

    asked = [key.trigger(group) + prompt for group in key.groups for prompt in group.prompts]
    answers = ask(LocalBackend(source, options, False, 64, model=model), asked, len(key.mark))
    return tuple(is_hit(answer, key.mark) for answer in answers)


def hit_claim(evidence: Evidence, key: WatermarkKey) -> Claim:
    value = evidence.metrics["hit_rate"]
    named = {"key_id": key.id, "commitment": key.commitment}
    return Claim(check=_NAME, value=value, tolerance=_TOLERANCE, parameters=named)


def _judged(evidence: Evidence) -> Measured:
    verdict, found = evidence.verdict(ALPHA)[0], evidence.metrics
    note = f"{verdict}, p = {found['p_value']:.2g}"
    return Measured(found["hit_rate"], note, verdict == "detected")


def _served_hit_rate(server: Backend, case: Case) -> Measured:
    return _judged(_evidence_from(server, case.given))


@check(_NAME, needs=KEY, served=_served_hit_rate)
def _hit_rate(model: "Model", case: Case) -> Measured:
    return _judged(evidence_in(model, case.given, as_checkpoint(case.source), case.options))
