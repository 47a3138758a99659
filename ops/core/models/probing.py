"""Find out, from a few short stock passes, how a model makes its logits and how it may be run.

A speed-up is used only if it gives what those passes give.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.checkpoints.structure import text_config
from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.models.devices import is_out_of_memory
from tllm.ops.core.models.forward import Replay, final_states, head_inputs
from tllm.ops.core.models.model import BANNED_LOGIT, Model, Traits
from tllm.ops.core.models.packing import pack

_MOST_PACKED = 8192  # nodes, for a tree that is run again and again
# Config keys whose values are lengths at which a model changes how it attends. A short pass
# cannot show that, so longer rows are never packed.
_LENGTHS = re.compile(
    r"window(_size|_len)?$|attention_chunk_size|local_attention$|index\w*_(topk|budget)$"
    r"|original_max_position_embeddings"
)
_COUNTED_FROM_START = re.compile("floor")  # these count a pass's tokens, whatever their positions
_RAMP = (2.0**-10, 2.0**24, -3.0, 0.5, 20.0)  # small, huge, then values to check with
_FLOAT32_ERROR, _HALF_ERROR = 2e-4, 0.15  # of a state's length
_SHARED = 3  # tokens that the two sequences begin with alike
_FOUND: dict[tuple[object, ...], Traits] = {}


def examine(net: Any, tokenizer: Any, shape: Architecture, where: str) -> Model:
    """The model with its traits. Refuses one that cannot be run rightly."""
    model = Model(net, tokenizer, shape, Traits())
    key = (type(net), net.config.to_json_string(use_diff=False), net.dtype, model.device)
    if key not in _FOUND:
        try:
            _find_traits(model)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            own = isinstance(error, InputError)
            cause = error if own else f"fails on plain text in transformers ({first_line(error)})"
            raise InputError(f"{where}: this {shape.model_type} model {cause}.") from error
        _FOUND[key] = model.traits
    return replace(model, traits=_FOUND[key])


def probe_sequences(model: Model) -> list[list[int]]:
    """Two sequences of unlike length, from plain text, so that no token has a special role."""
    ids = model.tokenizer("Every word here is as plain as any other.", add_special_tokens=False)
    tokens = [token % model.architecture.vocabulary for token in ids.input_ids * 15]
    return [tokens[:15], tokens[:_SHARED] + tokens[2:10][::-1]]


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Whether each sequence's states [tokens, d], computed in `dtype`, differ only by rounding."""
    errors = [
        (a.float() - b.float()).norm(dim=-1) / b.float().norm(dim=-1).clamp(min=1e-30)
        for a, b in zip(found, expected, strict=True)
    ]
    if dtype == torch.float32:
        return all(bool(own.max() <= _FLOAT32_ERROR) for own in errors)
    # A router's near tie may fall either way, hence the median.
    return all(bool(own.median() <= _HALF_ERROR) for own in errors)


def stock_precision(model: Model) -> torch.dtype:
    """How closely stock passes agree with each other. A GPU's kernels may round float32 too."""
    dtype: torch.dtype = model.net.dtype
    return dtype if model.device.type == "cpu" else torch.bfloat16


def holds(check: Callable[[], bool]) -> bool:
    """A model that was not written for a speed-up may fail in any way."""
    try:
        return check()
    except Exception:
        return False


@contextmanager
def in_float32(model: Model) -> Iterator[None]:
    """Rounding to 16 bits can hide a real fault. Only one block at a time takes the extra room."""
    narrow: dict[Tensor, Tensor] = {}

    def widen(parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter.dtype in {torch.bfloat16, torch.float16}:
                narrow[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            parameter.data = narrow.pop(parameter, parameter.data)

    net = model.net
    if net.dtype == torch.float32:
        yield
        return
    tables = [module for module in net.modules() if isinstance(module, nn.Embedding)]
    large = nn.ModuleList([*model.blocks, *tables, net.get_output_embeddings()])
    with ExitStack() as stack:
        stack.callback(restore, net.parameters())
        widen(set(net.parameters()) - set(large.parameters()))
        for table in tables:
            stack.enter_context(table.register_forward_hook(lambda _, x, out: out.float()))
        for block in model.blocks:
            stack.enter_context(block.register_forward_pre_hook(lambda b, _: widen(b.parameters())))
            stack.enter_context(block.register_forward_hook(lambda b, *_: restore(b.parameters())))
        yield


def stock_states(model: Model, sequences: Iterable[Sequence[int]]) -> list[Tensor]:
    """The reference: each sequence alone, in one stock pass."""
    return [head_inputs(model, input_ids=torch.tensor([tokens]))[0] for tokens in sequences]


@torch.no_grad()
def _find_traits(model: Model) -> None:
    traits, dtype, sequences = model.traits, stock_precision(model), probe_sequences(model)
    first, calls = _watch_pass(model, sequences[0])
    if model.architecture.is_encoder:
        return
    expected = [first, *stock_states(model, sequences[1:])]
    if not agree([expected[1][:_SHARED]], [first[:_SHARED]], dtype):
        raise InputError("lets a token see later ones, so it gives no likelihood of a text")

    def matches(length: int, dtype: torch.dtype) -> bool:
        tree = pack([sequence[:length] for sequence in sequences])
        final, wanted = final_states(model, tree), [states[:length] for states in expected]
        return agree([final[path] for path in tree.paths], wanted, dtype)

    def packs() -> bool:
        if model.net.dtype != torch.float32:
            expected[:] = stock_states(model, sequences)
        return matches(traits.reach, torch.float32)

    def replays() -> bool:
        tree = pack([sequence[: traits.reach] for sequence in sequences])
        again = Replay(model, tree, model.architecture.depth - 1)(torch.tensor(tree.paths[1][2:]))
        return agree([again], [expected[1][2 : traits.reach]], torch.float32)

    config = text_config(model.net).to_dict()
    traits.batches, traits.reach = True, len(first)
    traits.batches = holds(partial(matches, len(first), dtype))
    traits.reach = min([model.architecture.context, *_numbers(config, _LENGTHS)])
    most = min([_MOST_PACKED, *_numbers(config, _COUNTED_FROM_START)])
    # A convolution carries state from one branch into the next, however little.
    convolves = any(isinstance(m, nn.Conv1d) for block in model.blocks for m in block.modules())
    if convolves or not traits.batches or traits.reach <= _SHARED + 1 or most < 2 * len(first):
        return
    # Each check runs with its speed-up switched on.
    traits.most_packed, traits.replays = most, True
    with in_float32(model):
        traits.most_packed *= holds(packs)
        traits.replays = traits.most_packed > 0 and set(calls.values()) == {1} and holds(replays)


def _numbers(config: Mapping[str, Any], keys: re.Pattern[str]) -> Iterator[int]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, keys)
        elif type(value) is int and value > 0 and keys.search(str(key)):
            yield value


def _watch_pass(model: Model, tokens: Sequence[int]) -> tuple[Tensor, Counter[int]]:
    """One whole stock pass: its final states, and how often each block ran."""
    calls: Counter[int] = Counter()
    finals = []
    ramp = torch.tensor(_RAMP).repeat(len(tokens))[: len(tokens), None]

    def at_block(layer: int, _: nn.Module, inputs: Any, output: Any) -> None:
        calls[layer] += 1
        state = output if isinstance(output, Tensor) else output[0]
        model.traits.streams_first = state.dim() == 4 and state.shape[1:3] == (1, len(tokens))
        laid_out = model.traits.streams_first or state.shape[:2] == (1, len(tokens))
        reversible = hasattr(output, "_fields")  # as Reformer's, which keep two
        if reversible or not laid_out or state.shape[-1] % model.architecture.width:
            raise InputError("does not keep one state for each token in its blocks")

    def at_head(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if output.shape[:-1] != (1, len(tokens)):
            raise InputError("does not give its head one state for each token")
        finals.append(inputs[0][0])
        return ramp.to(output.device).expand(output.shape).clone()

    with ExitStack() as stack:
        for layer, block in enumerate(model.blocks):
            stack.enter_context(block.register_forward_hook(partial(at_block, layer)))
        stack.enter_context(model.net.get_output_embeddings().register_forward_hook(at_head))
        ids = torch.tensor([tokens], device=model.device)
        logits = model.net(input_ids=ids, use_cache=False).logits[0].float().cpu()
    if len(finals) != 1:
        raise InputError("does not make its logits with one pass through its head")
    _read_ramp(model, ramp[: len(_RAMP)], logits[: len(_RAMP)])
    return finals[0], calls


def _read_ramp(model: Model, given: Tensor, logits: Tensor) -> None:
    """The head's output was replaced by known values, so the logits show what follows it."""
    traits, cut_off = model.traits, model.architecture.vocabulary - logits.shape[1]
    logits = nn.functional.pad(logits, (0, cut_off), value=-torch.inf)
    banned = logits[0] <= BANNED_LOGIT
    small, huge = logits[:2, ~banned][:, 0].tolist()
    traits.banned, traits.scale = tuple(banned.nonzero()[:, 0].tolist()), small / _RAMP[0]
    expected = given * traits.scale
    if huge < traits.scale * _RAMP[1] / 2:
        traits.cap, expected = huge, torch.tanh(expected / huge) * huge
    slack = 1e-5 if model.net.dtype == torch.float32 else 1e-2
    if not torch.allclose(logits[:, ~banned], expected, rtol=slack):
        raise InputError("does more to its logits than scale, cap or mask them")
