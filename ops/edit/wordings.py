"""Facts as token sequences: bare, behind other text, and under the chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.tokens import Encoder, Encoding, joined
from tllm.ops.edit.facts import Fact

_QUESTION = re.compile(r"(?is).*[?\uff1f]|(what|which|who|where|how)\b[^?.,:]*")


@dataclass(frozen=True)
class Wording:
    """One way of putting a fact to the model."""

    prompt: list[int]
    target: list[int]
    at: int  # the position whose key stands for the subject

    @property
    def tokens(self) -> list[int]:
        """The input that predicts every target token."""
        return self.prompt + self.target[:-1]


@dataclass(frozen=True)
class Subject:
    """The facts about one subject. Their keys coincide, so they share one shift."""

    fitted: list[Wording]  # the shift must make these true; the first is the main one
    keyed: list[Wording]  # their keys receive the shift
    probe: list[int]  # the subject alone, where the paper's KL term is measured


class Phraser:
    """Turns facts into wordings for one model."""

    def __init__(self, encoder: Encoder, context: int, chat: bool | None) -> None:
        if chat and not encoder.has_chat_template:
            raise InputError("--chat needs a model with a chat template, and this one has none.")
        self.encoder, self._context, self._chat = encoder, context, chat

    def is_chat(self, prompt: str) -> bool:
        """By default a question to a chat model goes under its template, and a statement not."""
        if self._chat is not None:
            return self._chat
        return self.encoder.has_chat_template and bool(_QUESTION.fullmatch(prompt))

    def ask(self, prompt: str) -> list[int]:
        """A prompt with no target."""
        if self.is_chat(prompt):
            return self.encoder.chat([{"role": "user", "content": prompt}])[0].ids
        return self.encoder.plain(prompt).ids

    def word(self, fact: Fact, prefix: str = "", *, chat: bool | None = None) -> Wording:
        """The fact behind `prefix`, shortened or dropped if the context has no room for it."""
        prompt = prefix + fact.prompt
        chat = fact.chat if chat is None else chat
        if self.is_chat(fact.prompt) if chat is None else chat:
            turn = [{"role": "user", "content": prompt}]
            encoding, start, reply = self.encoder.chat(turn, fact.target)
        else:
            encoding, start, reply = (
                self.encoder.plain(joined(prompt, fact.target)),
                0,
                len(prompt),
            )
        if prefix and len(encoding.ids) > self._context:
            return self.word(fact, prefix[len(prefix) // 2 + 1 :], chat=chat)
        return _split(encoding, start + len(prefix) + fact.span[1], reply)

    def other_form(self, fact: Fact) -> list[Wording]:
        """A chat model's second way of meeting the fact, if it has one.

        For a question that is plain text. For a statement it is a reply that repeats it, and that
        reply must get to the end of the subject's name: its first tokens can set the target off.
        """
        if self._chat is not None or not self.encoder.has_chat_template:
            return []
        if self.is_chat(fact.prompt):
            return [self.word(fact, chat=False)]
        turn = [{"role": "user", "content": fact.prompt}]
        encoding, _, reply = self.encoder.chat(turn, joined(fact.prompt, fact.target))
        if len(encoding.ids) > self._context:
            return []
        whole = _split(encoding, reply + fact.span[1], reply + len(fact.prompt))
        begun = encoding.token_at(reply + fact.span[0]) + 1
        name = Wording(whole.prompt[:begun], whole.prompt[begun : whole.at + 1], begun - 1)
        return [whole, name] if name.target else [whole]

    def check(self, facts: Sequence[Fact]) -> None:
        """Refuse what the model could not take in, before it is loaded."""
        problems = []
        for fact in facts:
            wording = self.word(fact)
            others = [self.ask(text) for text in (*fact.paraphrases, *fact.neighbors)]
            longest = max(map(len, [wording.prompt, *others])) + len(wording.target)
            if longest > self._context:
                problems.append(
                    f"{fact.where}: {longest} tokens, but the model takes {self._context}."
                )
            elif not wording.prompt or not wording.target:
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
        fitted = [self.word(fact, before) for fact in facts for before in ("", prefix)]
        first, probe = facts[0], self.encoder.plain(facts[0].subject).ids
        leads = first.span[0] == 0 and not self.is_chat(first.prompt)
        extra = self.word(first, short) if leads else Wording(probe, [], len(probe) - 1)
        # The state at position 0 is huge and every later token leans on it, so it is left alone.
        # Either the finishing layer sees to such a wording, or its last prompt token stands in.
        if not finish or all(wording.at == 0 for wording in fitted):
            fitted = [w if w.at else Wording(w.prompt, w.target, len(w.prompt) - 1) for w in fitted]
        fitted = [wording for wording in fitted if wording.at] or fitted
        return Subject(fitted, fitted + [extra] * (extra.at > 0), probe)


def _split(encoding: Encoding, subject_end: int, target_start: int) -> Wording:
    first = encoding.token_at(target_start)
    at = min(encoding.last_token_before(subject_end), first - 1)
    return Wording(encoding.ids[:first], encoding.ids[first:], at)
