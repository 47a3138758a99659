"""Estimates of peak memory on the device that computes, from a model's shapes alone.

The factors count the tensors that exist at once. docs/benchmarks/memory.md checks them. Torch is
imported only when an estimate is made.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tllm.ops.core.checkpoints.files import Checkpoint, ModelFiles
from tllm.ops.core.options import RunOptions

if TYPE_CHECKING:
    import torch
    from torch import nn

LIBRARIES = 700 * 2**20  # torch and transformers in main memory; on a GPU, its context and kernels
USUAL_TOKENS = 512  # in one pass, and in a conversation whose length is not known
# For each channel of a state-space layer. transformers' scans keep 30 to 55 for the backward pass.
_SCAN_STATES = 40
MemoryEstimate = dict[str, int]


class Footprint:
    """The bytes that one language model takes, and that each kind of work on it adds."""

    def __init__(
        self, checkpoint: Checkpoint, options: RunOptions, dtype: "torch.dtype | None" = None
    ) -> None:
        from tllm.ops.core.models.devices import choose_device, compute_dtype, has_bfloat16
        from tllm.ops.core.models.loading import skeleton, weights_dtype

        device, net = choose_device(options.device), skeleton(checkpoint)
        self.net, self.shape, self.autocasts = net, checkpoint.architecture, has_bfloat16(device)
        dtype = dtype or compute_dtype(device, weights_dtype(checkpoint, options), options.dtype)
        self.itemsize: int = dtype.itemsize
        self.parameters: int = sum(parameter.numel() for parameter in net.parameters())
        self.blocks: list[nn.Module] = list(map(net.get_submodule, self.shape.blocks))
        config = net.config.get_text_config()
        self.states = [_states(block, config) for block in self.blocks]
        self._cached = _cached(config) * len(self.blocks)
        # The files are mapped, so they count too wherever the model is a converted copy of them.
        misaligned = any(tensor.start % 32 for tensor in checkpoint.tensors.values())
        converted = checkpoint.dtype != "float32" or self.shape.transposed or misaligned
        self.mapped = (device.type == "cpu") * _stored_bytes(checkpoint)
        self.loading: int = self.weights + converted * self.mapped

    @property
    def weights(self) -> int:
        return self.itemsize * self.parameters

    def logits(self, tokens: int) -> int:
        return 4 * tokens * self.shape.vocabulary

    def one_pass(self, tokens: int) -> int:
        """One block's states, or the logits and their softmax."""
        tokens = max(tokens, USUAL_TOKENS)
        return max(self.itemsize * tokens * max(self.states), 2 * self.logits(tokens))

    def reading(self, longest: int = 0) -> int:
        """The peak in scoring rows of up to `longest` tokens."""
        return max(self.loading, self.weights + self.one_pass(longest))

    def streaming(self, longest: int) -> int:
        """As `reading`, with only one block at a time on the device."""
        sizes = [sum(p.numel() for p in block.parameters()) for block in self.blocks]
        resident = self.parameters - sum(sizes) + max(sizes)
        return self.mapped + self.itemsize * resident + self.one_pass(longest)

    def generating(self, rows: int, new: int, prompt: int = USUAL_TOKENS) -> int:
        """The peak in adding `new` tokens to a batch of prompts."""
        cache = rows * min(prompt + new, self.shape.context) * self._cached
        work = self.itemsize * (cache + rows * prompt * max(self.states)) + 4 * self.logits(rows)
        return max(self.loading, self.weights + work)


def _stored_bytes(files: ModelFiles) -> int:
    return sum(tensor.size for tensor in files.tensors.values())


def _states(block: "nn.Module", config: Any) -> int:
    """Numbers that a token makes in a block: each matrix's input and output, and a scan's."""
    names = ("num_experts_per_tok", "moe_topk", "moe_top_k", "top_k_experts", "moe_k")
    chosen = _stated(config, *names) or 2
    total = 0
    for parameter in block.parameters():
        *_, stacked, rows, columns = (1, 1, 1, *parameter.shape)
        if min(rows, columns) > 1:  # a stack of matrices is experts, of which a token visits few
            total += min(stacked, chosen) * (rows + columns)
    for module in block.modules():
        if hasattr(module, "A_log") and hasattr(module, "out_proj"):
            total += _SCAN_STATES * module.get_parameter("out_proj.weight").shape[1]
    return total


def _cached(config: Any) -> int:
    """Numbers that a token leaves in one block's key-value cache."""
    if not (heads := _stated(config, "num_attention_heads")):
        return 0
    size = _stated(config, "head_dim") or _stated(config, "hidden_size") // heads
    return 2 * (_stated(config, "num_key_value_heads") or heads) * size


def _stated(config: Any, *names: str) -> int:
    """The first of these sizes that a config has, or 0. `getattr` raises if layers differ in it."""
    values = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)


def estimate(*peaks: float) -> MemoryEstimate:
    """What --dry-run reports, from the peak of each stage."""
    return {"peak_memory_bytes": LIBRARIES + round(max(peaks, default=0))}


def to_read(models: Iterable[ModelFiles], options: RunOptions, longest: int = 0) -> MemoryEstimate:
    """For scoring with one model at a time. Of other than a language model, the weights count."""
    return estimate(
        *(
            Footprint(model, options).reading(longest)
            if isinstance(model, Checkpoint)
            else 4 * model.parameters + _stored_bytes(model)
            for model in models
        )
    )


def to_generate(
    model: Checkpoint, options: RunOptions, rows: int, new: int, prompt: int = USUAL_TOKENS
) -> MemoryEstimate:
    return estimate(Footprint(model, options).generating(rows, new, prompt))
