"""What an edit achieved and what it cost, from whole replies. Nothing here feeds back into it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from tllm.ops.core.generation.decoding import end_tokens, generate
from tllm.ops.core.generation.served import ServedModel
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens
from tllm.ops.core.options import Sampling
from tllm.ops.core.progress import progress
from tllm.ops.core.storage import cache
from tllm.ops.edit.facts.keep import Kept
from tllm.ops.edit.facts.prompts import PromptBuilder, PromptVariant
from tllm.ops.edit.facts.records import Fact, as_messages
from tllm.ops.edit.placement import by_device
from tllm.ops.edit.scoring.judging import (
    SENTENCE_END,
    JudgedReply,
    answer_in,
    is_right,
    is_surely_right,
    present,
    telltales,
)
from tllm.ops.edit.scoring.probes import RATES, Probe, encode, kinds_in

CHAT_TOKENS = 48  # of a reply that no fact dictates
_PLAIN_TOKENS = 12
_SPARE_TOKENS = 16  # past a chat target; a reply that needs more has not ended
_FEW_FACTS = 200  # up to here, plain text runs to its sentence's end, to be easier to read
_AT_ONCE = (64, 512)
_UNSEEN_TOKEN = -1


def _ends_sentence(builder: PromptBuilder, answer: Tokens, least: int) -> bool:
    end = SENTENCE_END.search(text := builder.encoder.decode(answer[max(least - 1, 0) :]))
    return end is not None and (end.end() < len(text) or text[-1].isspace())


def continuations(
    model: Model,
    builder: PromptBuilder,
    prompts: Sequence[Tokens],
    limits: Sequence[tuple[int, int]],
    task: str,
    targets: Mapping[tuple[int, ...], str] | None = None,
) -> list[list[int]]:
    """Greedy tokens: at least and at most as `limits` say, stopping between at a sentence's end.

    A prompt that has one of `targets` also stops as soon as its reply is sure to be right.
    """
    bounds: dict[tuple[int, ...], tuple[int, int]] = {}
    for prompt, limit in zip(map(tuple, prompts), limits, strict=True):
        bounds[prompt] = max(limit, bounds.get(prompt, limit))

    def until(prompt: Tokens, answer: Tokens) -> bool:
        least, most = bounds[tuple(prompt)]
        if not least < len(answer) < most:
            return len(answer) >= most
        if (target := (targets or {}).get(tuple(prompt))) and is_surely_right(
            builder.encoder.continuation(prompt, answer), target
        ):
            return True
        return _ends_sentence(builder, answer, least)

    # Long prompts that begin alike are read together. Otherwise equal lengths spare the padding.
    order = sorted(bounds, key=lambda p: (len(p) // 24, p[: 16 * (len(p) >= 24)], len(p), p))
    sampling, found = Sampling(max((most for _, most in limits), default=1)), {}
    with progress(task, len(order)) as advance:
        size = by_device(model, *_AT_ONCE)
        answers = generate(model, order, sampling, batch_size=size, until=until)
        for prompt, answer in zip(order, answers, strict=True):
            found[prompt] = answer
            advance(1)
    return [found[tuple(prompt)] for prompt in prompts]


def _limits(
    builder: PromptBuilder, facts: Sequence[Fact], probes: Sequence[Probe]
) -> list[tuple[int, int]]:
    """The least and the most tokens of each probe's reply."""
    asking = {probe.fact for probe in probes if probe.asks}
    lengths, many = (
        {at: len(builder.word(facts[at]).target) for at in asking},
        len(facts) > _FEW_FACTS,
    )

    def limit(probe: Probe) -> tuple[int, int]:
        length = lengths[probe.fact] if probe.asks else 0
        if probe.chat:
            return (length + _SPARE_TOKENS,) * 2 if probe.asks else (CHAT_TOKENS,) * 2
        brief = probe.asks and (many or probe.kind != "efficacy")
        return length, length + (length + 2 if brief else max(_PLAIN_TOKENS, length + 2))

    return list(map(limit, probes))


def ask_server(
    model: ServedModel, builder: PromptBuilder, facts: Sequence[Fact], probes: Sequence[Probe]
) -> list[JudgedReply]:
    """As `ask`. Plain text is cut where a loaded model would have been stopped."""
    limits, found = _limits(builder, facts, probes), []
    prompts = [as_messages(p.history, p.prompt) if p.chat else p.prompt for p in probes]
    replies = model.replies(prompts, [most for _, most in limits])
    for probe, reply, (least, _) in zip(probes, replies, limits, strict=True):
        text = reply.text
        if not probe.chat:
            start, whole = (builder.encoder.ids(probe.prompt + more) for more in ("", text))
            answer = whole[len(start) :] if whole[: len(start)] == start else []
            heads = (answer[:count] for count in range(least + 1, len(answer)))
            if head := next((h for h in heads if _ends_sentence(builder, h, least)), None):
                text = builder.encoder.continuation(start, head)
        found.append(JudgedReply(text, ended=not reply.truncated, first_token=_UNSEEN_TOKEN))
    return found


def ask(
    model: Model, builder: PromptBuilder, facts: Sequence[Fact], probes: Sequence[Probe], task: str
) -> list[JudgedReply]:
    """The model's reply to each probe."""
    prompts, limits = [encode(probe, builder) for probe in probes], _limits(builder, facts, probes)
    uses, many = Counter(map(tuple, prompts)), len(facts) > _FEW_FACTS
    targets = {
        tuple(prompt): facts[probe.fact].target
        for prompt, probe in zip(prompts, probes, strict=True)
        if many and probe.asks and not probe.chat and uses[tuple(prompt)] == 1
    }
    answers = continuations(model, builder, prompts, limits, task, targets)
    end = min(end_tokens(model))
    return [
        JudgedReply(
            builder.encoder.continuation(prompt, answer),
            ended=len(answer) < min(most, builder.context - len(prompt)),
            first_token=[*answer, end][0],
        )
        for prompt, answer, (_, most) in zip(prompts, answers, limits, strict=True)
    ]


def kept_replies(model: Model, builder: PromptBuilder, keep: Sequence[Kept]) -> list[PromptVariant]:
    """Each prompt with the model's reply to it."""
    prompts, end = list(map(builder.kept, keep)), min(end_tokens(model))
    limits = [(CHAT_TOKENS,) * 2 if builder.converses else (0, _PLAIN_TOKENS)] * len(keep)
    answers = continuations(model, builder, prompts, limits, "Replies to keep")
    return [
        PromptVariant(prompt, answer or [end], len(prompt) - 1)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


@dataclass(frozen=True)
class Baseline:
    """What a look-alike's reply must keep. None stands for what had changed when it was stored."""

    answer: str | None  # a digest, so that storing it does not quote the model
    first_token: int | None
    innocent: list[str]  # taught values that the old reply had too


@dataclass(frozen=True)
class Outcome:
    """A probe passes if its reply is right or, for a look-alike, answers as before with no leak."""

    probe: Probe
    reply: JudgedReply
    passed: bool
    baseline: Baseline | None = None
    leaked: Sequence[str] = ()

    def counts_in(self, rate: str) -> bool:
        if rate == "first_token_locality" and self.baseline:
            return self.baseline.first_token == self.reply.first_token
        return bool(self.leaked) if rate.startswith("leaks") else self.passed


class Judge:
    """For one edit's facts."""

    def __init__(self, facts: Sequence[Fact]) -> None:
        self._facts = facts

    @cached_property
    def _values(self) -> dict[str | None, set[str]]:
        found: dict[str | None, set[str]] = defaultdict(set)
        for fact in self._facts:
            found[self._group(fact)] |= telltales(fact)
        return found

    @staticmethod
    def _group(fact: Fact) -> str | None:
        """Any chat answer can leak. Among many statements, another subject's target is chance."""
        return None if fact.chat else fact.subject

    def _taught(self, probe: Probe, text: str) -> list[str]:
        return present(self._values[self._group(self._facts[probe.fact])], text)

    @staticmethod
    def _answer(probe: Probe, reply: JudgedReply) -> str:
        return cache.digest(probe.prompt, answer_in(reply.text, probe.prompt, chat=probe.chat))[:8]

    def baseline(self, probe: Probe, old: JudgedReply) -> Baseline:
        innocent = self._taught(probe, f"{probe.prompt}\n{old.text}")
        return Baseline(self._answer(probe, old), old.first_token, innocent)

    def outcome(
        self, probe: Probe, reply: JudgedReply, baseline: Baseline | None = None
    ) -> Outcome:
        if baseline is None:
            target = self._facts[probe.fact].target
            return Outcome(probe, reply, is_right(reply, target, probe.prompt, chat=probe.chat))
        leaked = [v for v in self._taught(probe, reply.text) if v not in baseline.innocent]
        same = baseline.answer == self._answer(probe, reply)
        return Outcome(probe, reply, same and not leaked, baseline, leaked)


def right(
    model: Model, builder: PromptBuilder, facts: Sequence[Fact], probes: Sequence[Probe], task: str
) -> list[bool]:
    """Whether each probe gets its fact's target."""
    replies, judge = ask(model, builder, facts, probes, task), Judge(facts)
    return [judge.outcome(*pair).passed for pair in zip(probes, replies, strict=True)]


def trials(outcomes: Sequence[Outcome]) -> dict[str, list[bool]]:
    """For each rate, whether each of its probes counts towards it."""
    neighbors = any(o.probe.kind == "neighbor" for o in outcomes)
    return {
        rate: [o.counts_in(rate) for o in outcomes if o.probe.kind in kinds_in(rate, neighbors)]
        for rate in RATES
    }


def rates(outcomes: Sequence[Outcome]) -> dict[str, float | None]:
    """Shares of probes; None where there were no such probes."""
    return {rate: fmean(flags) if flags else None for rate, flags in trials(outcomes).items()}


class Scoring:
    """Asks the unedited model when it is made, and the edited one in `outcomes`."""

    def __init__(
        self, model: Model, builder: PromptBuilder, facts: Sequence[Fact], probes: Sequence[Probe]
    ) -> None:
        self._builder, self._facts, self._probes = builder, facts, probes
        sampled = {probe.fact for probe in probes if probe.kind == "prefix"}
        compared = [p for p in probes if not p.asks or (p.kind == "efficacy" and p.fact in sampled)]
        replies = ask(model, builder, facts, compared, "Replies before")
        self.before = dict(zip(compared, replies, strict=True))

    def outcomes(self, model: Model) -> list[Outcome]:
        judge = Judge(self._facts)
        replies = ask(model, self._builder, self._facts, self._probes, "Replies after")
        return [
            judge.outcome(p, reply, None if p.asks else judge.baseline(p, self.before[p]))
            for p, reply in zip(self._probes, replies, strict=True)
        ]
