"""The `fingerprint weights` operation. No torch here."""

import math
import os
import re
from typing import TYPE_CHECKING, Any

from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.lifecycle.memory import estimate
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.plots import plot_file
from tllm.ops.core.options import RunOptions
from tllm.ops.core.ownership import suspects
from tllm.ops.core.ownership.doubts import Doubts
from tllm.ops.core.ownership.suspects import Alpha
from tllm.ops.core.results import Result
from tllm.ops.core.settings import MainModel, ModelName, Plot
from tllm.ops.fingerprint.bases import find_base, open_weights

if TYPE_CHECKING:
    from tllm.ops.fingerprint.descent.verdicts import Finding

WRITER = "tllm fingerprint weights"
ALPHA = 0.001
_METRICS = ("p_value", "similarity", "layers_found", "changes_carried")
_SHOWN = ("reason", "base", "alpha", "plot")


def _peak(*models: ModelFiles) -> int:
    """Two float32 copies of a layer's largest matrix. Embeddings are read by the row."""
    inside = (t for model in models for n, t in model.tensors.items() if re.search(r"\d\.", n))
    return 8 * max((math.prod(tensor.shape) for tensor in inside), default=0)


def _reported(finding: "Finding") -> tuple[dict[str, Any], dict[str, Any]]:
    start, carried = finding.start, finding.carried
    if start is None:
        return dict.fromkeys(_METRICS), {}
    metrics = {
        "p_value": finding.p_value,
        "similarity": start.similarity,
        "layers_found": sum(match.found for match in start.layers) / len(start.layers),
        "changes_carried": carried and carried.value,
    }
    layers = [
        {
            "layer": match.layer,
            "suspect_layer": match.their_layer if match.found else None,
            "in_place": match.in_place,
            "tested": match.tested,
            "p_value": match.p_value,
            "similarity": match.similarity,
            "changes_carried": (own := finding.changes.get(match.layer)) and own.detail.value,
        }
        for match in start.layers
    ]
    return metrics, {
        "shared_start_p_value": start.p_value,
        "changes_carried_error": carried and carried.error,
        "stream_disguise": start.alignment.disguise,
        "layers": layers,
    }


@operation("fingerprint weights", _METRICS, one_process=True, one_device=True)
def weights(
    model: MainModel,
    suspect: ModelName,
    *,
    from_scratch: bool = False,
    alpha: Alpha = ALPHA,
    plot: Plot | None = None,
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Test whether `suspect` descends from `model`, from the weights of the two.

    Args:
        model: Your model: a hub name, a GGUF file, or a model, adapter or patch folder.
        suspect: The model to test, in any of the same forms.
        from_scratch: Whatever your model came from is yours too, and nobody else has it.
        alpha: The largest chance of accusing an innocent model.
        plot: Draw the evidence by layer there.
    """
    file = None if plot is None else plot_file(plot, force, WRITER)
    names = os.fspath(model), os.fspath(suspect)
    mine, theirs = open_weights(model, options.base), open_weights(suspect)
    base = find_base(mine, options.base, [theirs], from_scratch=from_scratch)
    details: dict[str, Any] = {"base": base and base.name, "alpha": alpha}
    if options.dry_run:
        return planned("verdict", **details, estimate=estimate(_peak(mine, theirs)))
    from tllm.ops.fingerprint.descent.layers import Layers  # torch takes seconds to import
    from tllm.ops.fingerprint.descent.verdicts import decide

    finding = decide(Layers(mine, names[0]), Layers(theirs, names[1]), base, alpha, options.seed)
    if file:
        from tllm.ops.fingerprint.descent.plot import draw

        details["plot"] = str(file.publish(draw(finding, names, WRITER, has_base=bool(base))))
    metrics, more = _reported(finding)
    result = Result(None, metrics, details | more, shown=_SHOWN)
    return suspects.judged(result, finding.verdict, finding.reason, Doubts())
