"""Choose each layer's operators from a calibration. The choice never depends on a prompt."""

import math

from tllm.ops.core.errors import InputError
from tllm.ops.mpc_infer.program.calibration import BlockSizes, Calibration, NormSizes
from tllm.ops.mpc_infer.program.plan import NORMED, WIDE, Block, Layout, NarrowNorm, Plan
from tllm.ops.mpc_infer.protocol.curves import HEADROOM, ROOT_LOWEST
from tllm.ops.mpc_infer.settings import ServeSettings

_NORM_PRECISION = 12  # bits below the smallest root mean square


def _range(size: float, least: int) -> int:
    return min(max(math.frexp(size)[1], least), WIDE)


def _norm(sizes: NormSizes, width: int, margin: float) -> NarrowNorm | None:
    """Centre the measured squares in the table of inverse roots, if the margins fit too."""
    scale = round(math.log2(width * math.sqrt(sizes.lowest * sizes.highest / ROOT_LOWEST)))
    highest = 2.0**scale / width
    fraction = _NORM_PRECISION - round(math.log2(sizes.lowest) / 2)
    fits = (
        highest * ROOT_LOWEST * margin**2 <= sizes.lowest and sizes.highest * margin**2 <= highest
    )
    if not fits or not 0 <= fraction <= NORMED - 4:
        return None
    within = _range(sizes.peak * margin, math.frexp(math.sqrt(highest))[1])
    return NarrowNorm(fraction=fraction, range=within, scale=scale)


def _block(sizes: BlockSizes, width: int, margin: float) -> Block:
    return Block(
        attention_norm=_norm(sizes.attention_norm, width, margin),
        mlp_norm=_norm(sizes.mlp_norm, width, margin),
        # A shortfall is a logarithm, so its margin is added.
        anchored=sizes.shortfall + 4 * math.log2(margin) <= HEADROOM,
        score_range=_range(sizes.spread * margin, 6),
        activation_range=_range(sizes.activation * margin, 4),
    )


def choose_plan(layout: Layout, calibration: Calibration, settings: ServeSettings) -> Plan:
    blocks, margin = calibration.blocks, settings.margin
    norms = [calibration.final_norm, *(n for b in blocks for n in (b.attention_norm, b.mlp_norm))]
    sizes = [math.sqrt(norm.highest * layout.width) for norm in norms]
    if (largest := max(*sizes, *(max(b.spread, b.activation) for b in blocks))) >= 2**WIDE:
        raise InputError(
            f"This model's values reach {largest:,.0f}, and the protocol holds only {2**WIDE:,}."
        )
    plan = Plan(
        layout=layout,
        prefix=calibration.prefix,
        blocks=[Block()] * layout.depth,
        exact=settings.exact,
        silu=settings.silu if layout.activation == "silu" else "sigma",
    )
    if settings.protocol == "baseline":
        return plan
    narrow = {
        "blocks": [_block(block, layout.width, margin) for block in blocks],
        "final_norm": _norm(calibration.final_norm, layout.width, margin),
        "logit_range": _range(calibration.logit_spread * margin, 1),
    }
    return plan.model_copy(update=narrow)
