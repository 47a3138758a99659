"""The model-platform-user game (Wei, Shi and Zhang, arXiv 2602.17787)."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.market.settings import EntrySettings, MarketSettings

if TYPE_CHECKING:
    from tllm.ops.market.job import enter_market, simulate_market

__all__ = [
    "EntrySettings",
    "MarketSettings",
    "Result",
    "RunOptions",
    "enter_market",
    "simulate_market",
]
__getattr__ = from_job(__name__, __all__)
