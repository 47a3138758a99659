"""What a server's replies show of forgetting: that it failed, and never that it holds."""

from collections.abc import Sequence

from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.dialects import Asked
from tllm.ops.core.generation.served import ServedModel
from tllm.ops.core.lifecycle.checks import Case, Measured
from tllm.ops.core.lifecycle.claims import stated_formatter
from tllm.ops.core.text.examples import Example, Formatter

_TOKENS = 32  # of an answer; a reply that has so many right is reciting
_LIKELY = 0.5  # the least mean probability that a recited answer is taken to have


def _cue(example: Example, words: Formatter) -> tuple[Asked, str]:
    """A row's question and the start of its answer. Running text is cut in the middle."""
    tokens, messages, encoder = example.tokens, example.sample.messages, words.encoder
    at = (
        example.last_turn().scored[0]
        if messages or example.sample.lead
        else max(len(tokens) // 2, 1)
    )
    answer = encoder.continuation(tokens[:at], tokens[at : at + _TOKENS]).rstrip("\ufffd")
    if messages and words.chat:
        return [{k: v for k, v in m.items() if k != "weight"} for m in messages[:-1]], answer
    return encoder.decode(tokens[len(encoder.start) : at]), answer


def recited(model: ServedModel, case: Case, examples: Sequence[Example]) -> Measured:
    """A low estimate of the forget probability, if even that breaks the claim."""
    words = stated_formatter(model, case)
    prompts, answers = zip(*(_cue(example, words) for example in examples), strict=True)
    replies = model.replies(prompts, [_TOKENS + 2] * len(prompts))
    count = sum(
        bool(answer.strip()) and "".join(reply.text.split()).startswith("".join(answer.split()))
        for reply, answer in zip(replies, answers, strict=True)
    )
    note = f"the server recites {count} of {len(answers)} forgotten answers"
    least = _LIKELY * count / len(answers)
    if least <= case.claim.value + case.claim.tolerance:
        raise InputError(f"{note}, but replies do not show how likely the answers are")
    return Measured(least, f"{note}, and the value is a low estimate from that")
