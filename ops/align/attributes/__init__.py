"""AttTok: attribute tokens for a vision-language model (Wang et al., ICLR 2026)."""

from typing import TYPE_CHECKING

from tllm.ops.align.attributes.settings import AttributeSettings
from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result

if TYPE_CHECKING:
    from tllm.ops.align.attributes.job import predict_attributes, teach_attributes

__all__ = ["AttributeSettings", "Result", "RunOptions", "predict_attributes", "teach_attributes"]
__getattr__ = from_job(__name__, __all__)
