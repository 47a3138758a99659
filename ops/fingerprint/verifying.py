"""Score a suspect with a stored key."""

from collections.abc import Sequence
from typing import Any

import torch

from tllm.ops.core.ownership.keys import Arrays
from tllm.ops.fingerprint.creating import score_of
from tllm.ops.fingerprint.key import Access, FingerprintKey
from tllm.ops.fingerprint.probes import ModelProbe
from tllm.ops.fingerprint.verifiers import Verifier, answer_features


def _verifier(arrays: Arrays, access: Access) -> Verifier:
    own = {n.partition(".")[2]: a for n, a in arrays.items() if n.startswith(f"{access}.")}
    return Verifier.of({name: torch.tensor(array) for name, array in own.items()})


@torch.no_grad()
def score_probe(
    key: FingerprintKey, arrays: Arrays, probe: ModelProbe[Any], access: Access
) -> float:
    queries = torch.tensor(arrays["images"]) / 255 if "images" in arrays else key.prompts
    return score_of(probe, queries, _verifier(arrays, access), access, key.model_kind)


def score_answers(key: FingerprintKey, arrays: Arrays, answers: Sequence[str]) -> float:
    return _verifier(arrays, "answers").score(answer_features(answers, key.model_kind))
