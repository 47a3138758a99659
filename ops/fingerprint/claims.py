"""A fingerprint changes no weight, so its key brings the claim to an audit. No torch here."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.checks import Case, KeyNeed, Measured, check
from tllm.ops.core.ownership.keys import Arrays
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.fingerprint.bases import with_known_base
from tllm.ops.fingerprint.key import FingerprintKey
from tllm.ops.fingerprint.settings import ALPHA

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

_NAME = "fingerprint.score"


def _brought(
    read: tuple[FingerprintKey, Arrays], _: Place, __: Sequence[Case], new: Callable[[Claim], Case]
) -> list[Case]:
    case, weights = new(Claim(check=_NAME, value=0, tolerance=0)), read[0].weights
    steps = case.source.lineage.steps
    hashes = [*(step.weights_before for step in steps[:1]), *(s.weights_after for s in steps)]
    case.traceable = weights in hashes
    case.number = hashes.index(weights) if case.traceable else 0
    return [case]


def _refuse_classifier(case: Case) -> None:
    if case.given and case.given[0].model_kind != "causal":
        raise InputError("it is a classifier's key: run `tllm fingerprint verify`")


_KEY = KeyNeed("fingerprint", FingerprintKey.read, is_one=FingerprintKey.is_one, cases=_brought)
_SERVED = "a server is tested on its answers: run `tllm fingerprint verify --endpoint`"


@check(_NAME, needs=_KEY, prepare=_refuse_classifier, served=_SERVED)
def _score(model: "Model", case: Case) -> Measured:
    from tllm.ops.fingerprint.probes import CausalProbe
    from tllm.ops.fingerprint.verifying import score_probe

    key, arrays = case.given
    key = with_known_base(key, case.source.folder)
    score = score_probe(key, arrays, CausalProbe(model, key.names), "scores")
    _, verdict, reason = key.verdict(score, "scores", ALPHA)
    note, unsure = f"{verdict}: {reason}".rstrip("."), verdict == "inconclusive"
    return Measured(score, note, verdict == "detected", unsure=unsure)
