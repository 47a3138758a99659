"""Recognise a model with no change to its weights, and find which models are alike."""

from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.options import RunOptions
from tllm.ops.core.ownership.suspects import Suspect
from tllm.ops.core.results import Result
from tllm.ops.fingerprint.comparing import similarity
from tllm.ops.fingerprint.descent.job import weights
from tllm.ops.fingerprint.job import create, verify
from tllm.ops.fingerprint.retesting import transfer
from tllm.ops.fingerprint.settings import FingerprintSettings

__all__ = [
    "EndpointSettings",
    "FingerprintSettings",
    "Result",
    "RunOptions",
    "Suspect",
    "create",
    "similarity",
    "transfer",
    "verify",
    "weights",
]
