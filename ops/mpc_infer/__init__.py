"""Two-party private inference: the client hides its prompt, and the owner its weights."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.mpc_infer.settings import Network, QuerySettings, ServeSettings

if TYPE_CHECKING:
    from tllm.ops.mpc_infer.job import (
        calibrate,
        deal,
        infer_locally,
        make_certificates,
        query,
        serve,
    )

__all__ = [
    "Network",
    "QuerySettings",
    "Result",
    "RunOptions",
    "ServeSettings",
    "calibrate",
    "deal",
    "infer_locally",
    "make_certificates",
    "query",
    "serve",
]
__getattr__ = from_job(__name__, __all__)
