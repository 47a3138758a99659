"""AttTok: attribute tokens for a vision-language model (Wang et al., ICLR 2026)."""

from tllm.ops.align.attributes.job import predict_attributes, teach_attributes
from tllm.ops.align.attributes.settings import AttributeSettings
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result

__all__ = ["AttributeSettings", "Result", "RunOptions", "predict_attributes", "teach_attributes"]
