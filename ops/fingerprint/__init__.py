"""Recognise a model with no change to its weights, and find which models are alike."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.fingerprint.settings import FingerprintSettings

if TYPE_CHECKING:
    from tllm.ops.fingerprint.job import (
        EndpointSettings,
        Suspect,
        create,
        similarity,
        transfer,
        verify,
    )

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
]
__getattr__ = from_job(__name__, __all__)
