"""The model-platform-user game (Wei, Shi and Zhang, arXiv 2602.17787)."""

from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.market.job import enter_market, simulate_market
from tllm.ops.market.settings import EntrySettings, MarketSettings

__all__ = [
    "EntrySettings",
    "KeepSettings",
    "MarketSettings",
    "Result",
    "RunOptions",
    "enter_market",
    "simulate_market",
]
