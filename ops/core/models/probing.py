"""Find out, from a few short stock passes, how a model makes its logits and how it may be run.

A speed-up is used only if it gives what those passes give.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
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

_MOST_PACKED = 2048  # nodes. A dense mask grows with their square, and stock attention needs none.
# Config keys whose values are lengths at which a model changes how it attends. A short pass
# cannot show that, so longer rows are never packed.
_LENGTHS = re.compile(
    r"window(_size|_len)?$|attention_chunk_size|local_attention$|index\w*_(topk|budget)$"
    r"|original_max_position_embeddings"
)
_COUNTED_FROM_START = re.compile("floor")  # these count a pass's tokens, whatever their positions
_RAMP = (2.0**-10, 2.0**24, -3.0, 0.5, 20.0)  # small, huge, then values to check with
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
    tokens = [token % model.architecture.vocabulary for token in ids.input_ids * 11]
    return [tokens[:11], tokens[:_SHARED] + tokens[6:10][::-1]]


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sets of rows differ only as sums taken in another order do."""
    errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    if dtype == torch.float32:
        return bool(errors.nan_to_num(0, 1).max() <= 2e-4 and found.isfinite().all())
    return bool(errors.mean() <= 0.05)  # in 16 bits a router's near tie may fall either way


def holds(check: Callable[[], bool]) -> bool:
    """A model that was not written for a speed-up may fail in any way."""
    try:
        return check()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False


@torch.no_grad()
def _find_traits(model: Model) -> None:
    traits, dtype, sequences = model.traits, model.net.dtype, probe_sequences(model)
    first, calls = _watch_pass(model, sequences[0])
    if model.architecture.is_encoder:
        return
    expected = [first, head_inputs(model, input_ids=torch.tensor(sequences[1:]))[0]]
    if not agree(expected[1][:_SHARED], first[:_SHARED], dtype):
        raise InputError("lets a token see later ones, so it gives no likelihood of a text")

    def matches(length: int) -> bool:
        tree = pack([sequence[:length] for sequence in sequences])
        nodes = [node for path in tree.paths for node in path]
        wanted = torch.cat([states[:length] for states in expected])
        return agree(final_states(model, tree)[nodes], wanted, dtype)

    def replays(length: int) -> bool:
        tree = pack([sequence[:length] for sequence in sequences])
        again = Replay(model, tree, model.architecture.depth - 1)(torch.tensor(tree.paths[1][2:]))
        return agree(again, expected[1][2:length], dtype)

    config = text_config(model.net).to_dict()
    traits.batches, traits.reach = True, len(first)
    traits.batches = holds(partial(matches, len(first)))
    traits.reach = min([model.architecture.context, *_numbers(config, _LENGTHS)])
    traits.most_packed = min([_MOST_PACKED, *_numbers(config, _COUNTED_FROM_START)])
    # Rounding could hide a little state that flows from one branch into the next.
    stateful = any(
        isinstance(module, nn.Conv1d) for block in model.blocks for module in block.modules()
    )
    checkable = traits.reach > _SHARED + 1 and traits.most_packed >= sum(map(len, sequences))
    if stateful or not (traits.batches and checkable and holds(partial(matches, traits.reach))):
        traits.most_packed = 0
    traits.replays = traits.most_packed > 0 and set(calls.values()) == {1}
    traits.replays = traits.replays and holds(partial(replays, traits.reach))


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
        if not laid_out or state.shape[-1] % model.architecture.width:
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
    if not torch.allclose(
        logits[:, ~banned], expected, rtol=1e-2 * (model.net.dtype != torch.float32) + 1e-5
    ):
        raise InputError("does more to its logits than scale, cap or mask them")
