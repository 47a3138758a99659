"""Two-party private inference: the client hides its prompt, and the owner its weights."""

from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.mpc_infer.job import calibrate, deal, infer_locally, make_certificates, query, serve
from tllm.ops.mpc_infer.settings import Network, QuerySettings, ServeSettings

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
