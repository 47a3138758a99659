"""Facts as token sequences: bare, behind other text, and under the chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.text.tokens import Encoder, Encoding, joined
from tllm.ops.edit.facts.keep import Kept
from tllm.ops.edit.facts.phrasebook import senses
from tllm.ops.edit.facts.records import Fact, Turns, as_messages, under_system

_QUESTION = re.compile(r"(?is).*[?\uff1f]|(what|which|who|where|how)\b[^?.,:]*")


@dataclass(frozen=True)
class PromptVariant:
    """One way of putting a fact to the model."""

    prompt: list[int]
    target: list[int]
    at: int  # the position whose key stands for the subject
    banned: bool = False  # whether the target is what the model must stop saying

    @property
    def tokens(self) -> list[int]:
        """The input that predicts every target token."""
        return self.prompt + self.target[:-1]


@dataclass(frozen=True)
class Subject:
    """The facts about one subject. Their keys coincide, so they share one shift."""

    fitted: list[PromptVariant]  # the shift must make these true; the first is the main one
    keyed: list[PromptVariant]  # their keys receive the shift
    probe: list[int]  # the subject alone, where the paper's KL term is measured


class PromptBuilder:
    """Turns facts into wordings for one model."""

    def __init__(
        self, encoder: Encoder, context: int, chat: bool | None, system: str | None = None
    ) -> None:
        if (chat or system) and not encoder.has_chat_template:
            flag = "--chat" if chat else "--system"
            raise InputError(f"{flag} needs a model with a chat template, and this one has none.")
        self.encoder, self.context, self._chat, self.system = encoder, context, chat, system

    @cached_property
    def takes_system(self) -> bool:
        try:
            self.encoder.chat(as_messages((("system", "a"),), "b"))
        except InputError:
            return False
        return True

    def settled(self, fact: Fact) -> Fact:
        """The fact with its form decided. --chat and --no-chat overrule the source's."""
        stated = fact.chat if self._chat is None and self.encoder.has_chat_template else None
        chat = self.is_chat(fact.prompt) if stated is None else stated
        if fact.history and not chat:
            raise InputError(f"{fact.where}: a conversation needs the model's chat template.")
        return replace(fact, chat=chat)

    def converse(self, history: Turns, prompt: str) -> list[int]:
        """A conversation up to the start of the reply."""
        return self.encoder.chat(as_messages(history, prompt))[0].ids

    def reply(self, fact: Fact) -> list[int]:
        """A chat fact's target, and the token that ends the turn."""
        encoding, start = self.encoder.chat(as_messages(fact.history, fact.prompt), fact.target)
        return encoding.ids[encoding.token_at(start) :] + (
            self.encoder.turn_end or self.encoder.end
        )

    def public(self) -> "PromptBuilder":
        """The same without the system prompt."""
        return PromptBuilder(self.encoder, self.context, self._chat)

    @property
    def converses(self) -> bool:
        return self._chat is not False and self.encoder.has_chat_template

    def kept(self, kept: Kept) -> list[int]:
        """To a chat model it is a message, whether or not it is a question."""
        if kept.history or self.converses:
            return self.converse(under_system(kept.history, self.system), kept.prompt)
        return self.encoder.plain(kept.prompt).ids

    def has_room(self, tokens: Sequence[int], more: int = 1) -> bool:
        return len(tokens) + more <= self.context

    def is_chat(self, prompt: str) -> bool:
        """By default a question to a chat model goes under its template, and a statement not."""
        if self._chat is not None:
            return self._chat
        return self.encoder.has_chat_template and bool(_QUESTION.fullmatch(prompt))

    def ask(self, prompt: str) -> list[int]:
        """A prompt with no target."""
        if self.is_chat(prompt):
            return self.converse(under_system((), self.system), prompt)
        return self.encoder.plain(prompt).ids

    def word(self, fact: Fact, prefix: str = "", *, chat: bool | None = None) -> PromptVariant:
        """The fact behind `prefix`, shortened or dropped if the context has no room for it."""
        prompt = prefix + fact.prompt
        chat = fact.chat if chat is None else chat
        if self.is_chat(fact.prompt) if chat is None else chat:
            turns = as_messages(under_system(fact.history, self.system), prompt)
            encoding, reply = self.encoder.chat(turns, fact.target)
            start = self.encoder.last_message_at(turns)
        else:
            encoding, start, reply = (
                self.encoder.plain(joined(prompt, fact.target)),
                0,
                len(prompt),
            )
        if prefix and len(encoding.ids) > self.context:
            return self.word(fact, prefix[len(prefix) // 2 + 1 :], chat=chat)
        return _split(encoding, start + len(prefix) + fact.span[1], reply)

    def fitting(self, fact: Fact, prefix: str) -> str:
        """As much of the end of `prefix` as leaves room for the fact and the end of its reply."""
        while prefix:
            longer = replace(fact, prompt=prefix + fact.prompt)
            if self.has_room(self.word(longer).tokens, 4):
                break
            prefix = prefix[len(prefix) // 2 + 1 :]
        return prefix

    def finished(self, fact: Fact, prefix: str = "") -> PromptVariant:
        """As `word`, but a chat reply goes on to end its turn."""
        variant = self.word(fact, prefix)
        end = self.reply(fact)[-1:] if fact.chat else []
        return replace(variant, target=variant.target + end)

    def banned(self, fact: Fact, variant: PromptVariant) -> PromptVariant:
        """The wording up to its target's first telling token, which is banned."""
        asked, said = senses(fact.prompt), variant.target
        telling = (
            i for i in range(len(said)) if senses(self.encoder.decode(said[i : i + 1])) - asked
        )
        first = next(telling, 0)
        return PromptVariant(variant.prompt + said[:first], [said[first]], variant.at, banned=True)

    def other_form(self, fact: Fact) -> list[PromptVariant]:
        """A chat model's second way of meeting the fact, if it has one.

        For a question that is plain text. For a statement it is a reply that repeats it, and that
        reply must get to the end of the subject's name: its first tokens can set the target off.
        """
        if self._chat is not None or not self.encoder.has_chat_template:
            return []
        if fact.chat:
            return [self.word(fact, chat=False)]
        turn = [{"role": "user", "content": fact.prompt}]
        encoding, reply = self.encoder.chat(turn, joined(fact.prompt, fact.target))
        if len(encoding.ids) > self.context:
            return []
        whole = _split(encoding, reply + fact.span[1], reply + len(fact.prompt))
        begun = encoding.token_at(reply + fact.span[0]) + 1
        name = PromptVariant(whole.prompt[:begun], whole.prompt[begun : whole.at + 1], begun - 1)
        return [whole, name] if name.target else [whole]

    def check(self, facts: Sequence[Fact], keep: Sequence[Kept] = ()) -> None:
        """Refuse what the model could not take in, before it is loaded."""
        problems = [
            f"{kept.where}: {length} tokens, but the model takes {self.context - 1}."
            for kept in keep
            if (length := len(self.kept(kept))) >= self.context
        ]
        for fact in facts:
            variant = self.finished(fact)
            others = [self.ask(text) for text in (*fact.paraphrases, *fact.neighbors)]
            longest = max(map(len, [variant.prompt, *others])) + len(variant.target)
            if longest > self.context:
                problems.append(
                    f"{fact.where}: {longest} tokens, but the model takes {self.context}."
                )
            elif not variant.prompt or not variant.target:
                problems.append(f"{fact.where}: the prompt and the target merge into one token.")
        refuse_all(problems)

    def subjects(
        self, facts: Sequence[Fact], prefixes: Sequence[str], *, finish: bool
    ) -> list[Subject]:
        """Group the facts by subject. Neighbours in the list share a prefix, to share its cost."""
        groups: dict[str, list[Fact]] = {}
        for fact in facts:
            groups.setdefault(fact.subject, []).append(fact)
        return [
            self._subject(group, prefixes[index // 16 % len(prefixes)], prefixes[0], finish)
            for index, group in enumerate(groups.values())
        ]

    def _subject(self, facts: Sequence[Fact], prefix: str, short: str, finish: bool) -> Subject:
        fitted = [self.finished(fact, before) for fact in facts for before in ("", prefix)]
        first, probe = facts[0], self.encoder.plain(facts[0].subject).ids
        leads = first.span[0] == 0 and not first.chat
        extra = self.word(first, short) if leads else PromptVariant(probe, [], len(probe) - 1)
        # The state at position 0 is huge and every later token leans on it, so it is left alone.
        # Either the refined layer sees to such a wording, or its last prompt token stands in.
        if not finish or all(variant.at == 0 for variant in fitted):
            fitted = [
                w if w.at else PromptVariant(w.prompt, w.target, len(w.prompt) - 1) for w in fitted
            ]
        fitted = [variant for variant in fitted if variant.at] or fitted
        return Subject(fitted, fitted + [extra] * (extra.at > 0), probe)


def _split(encoding: Encoding, subject_end: int, target_start: int) -> PromptVariant:
    first = encoding.token_at(target_start)
    at = min(encoding.last_token_before(subject_end), first - 1)
    return PromptVariant(encoding.ids[:first], encoding.ids[first:], at)
