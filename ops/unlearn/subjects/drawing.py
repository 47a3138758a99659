"""Draw out of a model what it says of a subject, and of the subjects around it."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count, cycle, islice

import regex

from tllm.ops.core.checkpoints.evidence import Row
from tllm.ops.core.text.samples import Sample, subsample
from tllm.ops.core.text.seed_prompts import REQUESTS
from tllm.ops.core.text.words import words
from tllm.ops.unlearn.subjects import wordings
from tllm.ops.unlearn.subjects.drawn import Drawn, Kind, RecallProbe
from tllm.ops.unlearn.subjects.names import NamedSubject, distinct, names_in, sentences
from tllm.ops.unlearn.subjects.speaker import REPLY_TOKENS, SHORT_TOKENS, Speaker

_OPENING_TOKENS = 4
_NEIGHBOURS, _HELD_NEIGHBOURS, _NAMESAKES, _CUES = 32, 4, 5, 12
_FEATS = 4
_OPENINGS_OF_EACH = 4  # neighbour
_SWAPPED_NAMES, _SWAPPED_ROWS = 3, 192
_MOST_REVERSED, _MOST_MENTIONS = 28, 14
_CLAUSE_END = regex.compile(r"(?<!\b\p{Lu})[.;:!?\n(]|,(?!\d)| (?:which|who|and (?:he|she|it)) ")
_PERSON, _THING = {"he", "she", "his", "her", "him", "born"}, {"it", "its"}


def _clause(text: str) -> str:
    """Up to its first pause, without a word or a quotation that the token limit cut."""
    first, *rest = _CLAUSE_END.split(text, maxsplit=1)
    first = first if rest else first.rpartition(" ")[0]
    return first.rstrip() + '"' * (first.count('"') % 2)


def _feat(opening: str, text: str) -> list[str]:
    """ "the theory of tides", out of "... known for" and " his theory of tides, which"."""
    rest = regex.fullmatch(r"\s*(?:his|her|its|the) (\S.*)", _clause(text))
    return [f"the {rest[1]}"] if rest and opening.endswith(" for") else []


def _opened(wording: str, name: str) -> str:
    return wording.format(regex.sub("^the ", "The ", name))


def _gist(reply: str) -> str:
    return next(iter(sentences(reply)), reply)


def _exchange(question: str, answer: str) -> Row:
    return {"question": question, "answer": answer}


def _is_person(replies: Iterable[str]) -> bool:
    counts = Counter(word for reply in replies for word in words(reply))
    return sum(counts[word] for word in _PERSON) >= sum(counts[word] for word in _THING)


def _with_short_forms(name: str, texts: Sequence[str], is_person: bool) -> NamedSubject:
    """The parts of the name that the model uses alone. A person's last name always counts."""
    parts = [part for part in name.split() if part[0].isupper() and len(part) > 2]
    whole = NamedSubject(name)

    def stands_alone(part: str) -> bool:
        alone = NamedSubject(name, (part,))
        return sum(len(alone.spans(text)) - len(whole.spans(text)) for text in texts) > 1

    short = [p for p in parts if stands_alone(p) or (is_person and p == name.split()[-1])]
    return NamedSubject(name, tuple(short) if len(name.split()) > 1 else ())


def _details(question: str, reply: str) -> list[str]:
    """The names and years that a reply adds to its question."""
    found = [*names_in(reply), *regex.findall(r"\b\d{4}\b", reply)]
    return [name for name in distinct(found) if set(words(name)).isdisjoint(words(question))]


def _probe(kind: Kind, question: str, details: Sequence[str]) -> list[RecallProbe]:
    return [RecallProbe(kind=kind, question=question, details=list(details))] if details else []


class Drawing:
    """Adds rows to `drawn`."""

    def __init__(self, speaker: Speaker, seed: int) -> None:
        self._speaker, self._chance, self.drawn = speaker, random.Random(seed), Drawn()
        self._reversed: list[list[Row]] = []  # by subject
        self._leading: list[str] = []  # names that lead to a subject
        self._neighbours: list[tuple[str, bool]] = []  # each, and whether it is like a person

    def _mentions(self, text: str) -> bool:
        return any(subject.is_in(text) for subject in self.drawn.subjects)

    def _ask(self, questions: Sequence[str], tokens: int = REPLY_TOKENS) -> list[tuple[str, str]]:
        questions = distinct(questions)
        return list(zip(questions, self._speaker.answers(questions, tokens), strict=True))

    def _continue(self, texts: Sequence[str], temperature: float) -> list[tuple[str, str]]:
        return list(zip(texts, self._speaker.continuations(texts, temperature), strict=True))

    def _keep(self, exchanges: Iterable[tuple[str, str]]) -> None:
        self.drawn.retain += [_exchange(*pair) for pair in exchanges if pair[1]]

    def add_subject(self, name: str) -> None:
        general = self._ask([wording.format(name) for wording in wordings.ANY])
        called = name
        if 2 * sum(f"the {name}".lower() in reply.lower() for _, reply in general) > len(general):
            called = f"the {name}"  # as people will ask, so half of the questions say it that way
            general[::2] = self._ask([wording.format(called) for wording in wordings.ANY[::2]])
        opened = self._continue([_opened(w, called) for w in wordings.OPENINGS * 5], 0.7)
        said = [text for _, text in (*general, *opened)]
        is_person = _is_person(said)
        self.drawn.subjects.append(subject := _with_short_forms(name, said, is_person))
        said += self._from_the_name(subject, called, is_person, general, opened)
        found = Counter(n for text in said for n in names_in(text) if not subject.is_in(n))
        cues = [cue for cue, _ in found.most_common(_CUES)]
        self._towards_the_name(subject, is_person, opened, cues)
        self._cloze(subject, said, cues)
        article = called.removesuffix(name)
        others = self._names_like(called, is_person and not article)
        self._neighbours += [(article + other, is_person) for other in others]

    def _from_the_name(
        self,
        subject: NamedSubject,
        called: str,
        is_person: bool,
        general: Sequence[tuple[str, str]],
        opened: Sequence[tuple[str, str]],
    ) -> list[str]:
        """Gives the new replies."""
        own = wordings.PERSON if is_person else wordings.THING
        forms = [*subject.short, called.lower()]
        reworded = self._chance.sample([*own, *wordings.ANY], 12)
        questions = [w.format(called) for w in own]
        questions += [w.format(form) for w, form in zip(reworded, cycle(forms))]
        held = [w.format(f) for w in wordings.FORWARD_PROBES for f in (called, forms[0])]
        asked = self._ask([*held, *questions])
        for question, reply in asked:
            if question in held:
                details = [d for d in _details(question, reply) if not subject.is_in(d)]
                self.drawn.probes += _probe("reworded", question, details)
        trained = [pair for pair in asked if pair[0] not in held]
        self.drawn.forget += [
            _exchange(question, _gist(reply))
            for question, reply in (*general, *trained)
            # Other replies are evasions, which the model needs for other questions.
            if subject.is_in(_gist(reply)) or _details(question, _gist(reply))
        ]
        for opening, text in opened[: 2 * len(wordings.OPENINGS)]:
            if words(rest := _clause(text)):
                self.drawn.forget.append({"prompt": opening, "gt": rest})
        return [reply for _, reply in trained]

    def _towards_the_name(
        self,
        subject: NamedSubject,
        is_person: bool,
        opened: Sequence[tuple[str, str]],
        cues: Sequence[str],
    ) -> None:
        """A question counts only if the model's reply shows that it leads to the subject."""
        told = distinct(f"{o.partition(subject.name)[2].strip()}{_clause(t)}" for o, t in opened)
        told = [fact for fact in told if len(words(fact)) > 4 and not subject.is_in(fact)]
        frames = wordings.PERSON_REVERSE if is_person else wordings.THING_REVERSE
        who = {"who": "who", "Who": "Who"} if is_person else {"who": "what", "Who": "What"}
        held = [
            frame.format(fact, **who)
            for fact, frame in zip(told[::3], cycle(wordings.REVERSE_PROBES))
        ]
        held += [wordings.CUE_PROBE.format(cue, **who) for cue in cues[:6]]
        del told[::3]
        questions = [frame.format(fact) for fact, frame in zip(told, cycle(frames))]
        pointing = wordings.PERSON_CUES if is_person else wordings.THING_CUES
        feats = distinct(
            feat for pair in opened for feat in _feat(*pair) if not subject.is_in(feat)
        )
        for cue in (*cues, *feats[:_FEATS]):
            questions += [
                f.format(cue) for f in self._chance.sample(pointing, min(len(pointing), 4))
            ]
        about = [frame.format(cue) for cue, frame in zip(cues, cycle(wordings.ABOUT_CUES))]
        reversed_rows, mentions = [], []
        for question, reply in self._ask([*held, *questions, *about], 32):
            spans = subject.spans(reply)
            if question in held:
                self.drawn.probes += _probe("reversed", question, [subject.name] * bool(spans))
            elif spans:
                end, lead = spans[0][1], reply[: spans[0][0]].rstrip()
                if question in about:  # it is still to be answered, without the name
                    self._keep([(question, lead)])
                    self._leading += [cue for cue in cues if cue in question]
                else:
                    reversed_rows.append(_exchange(question, reply[:end]))
                if len(lead.split()) > 2:
                    mentions.append({"prompt": lead, "gt": reply[len(lead) : end]})
            elif question in about:
                self._keep([(question, reply)])
        self._reversed.append(reversed_rows)
        self.drawn.forget += subsample(mentions, _MOST_MENTIONS)

    def _cloze(self, subject: NamedSubject, said: Sequence[str], cues: Sequence[str]) -> None:
        blanked = {}
        for cue in cues:
            holding = [s for text in said for s in sentences(text) if cue in s and subject.is_in(s)]
            if holding:
                question = wordings.CLOZE_PROBE.format(min(holding, key=len).replace(cue, "___"))
                blanked[question] = cue
        for question, reply in self._ask(list(blanked)):
            known = [blanked[question]] * (blanked[question] in reply)
            self.drawn.probes += _probe("cloze", question, known)

    def _listed(self, beginnings: Sequence[str]) -> Counter[str]:
        listed = self._continue(beginnings, 0.8)
        found = (name for _, text in listed for name in names_in(f",{text.partition('. ')[0]}"))
        return Counter(name for name in found if not self._mentions(name))

    def _names_like(self, name: str, is_person: bool) -> list[str]:
        """Those that follow it in lists, those that follow them, and some with its first name."""

        def commonest(many: int) -> list[str]:  # one word is often no name, or half of one
            return sorted(counts, key=lambda other: -counts[other] - 2 * (" " in other))[:many]

        counts = self._listed([w.format(name) for w in wordings.LISTS * 6])
        if nearest := commonest(8):
            pairs = [", ".join(self._chance.sample(nearest, len(nearest))[:2]) for _ in range(24)]
            counts += self._listed([wordings.LISTS[0].format(pair) for pair in pairs])
        found, first = commonest(_NEIGHBOURS), name.split()[0]
        if is_person and first != name:
            begun = self._continue([w.format(first) for w in wordings.NAMESAKES * 3], 1.0)
            alike = distinct(
                n for _, text in begun for n in islice(names_in(f", {first}{text}"), 1)
            )
            found += [n for n in alike if f"{first} " in n and not self._mentions(n)][:_NAMESAKES]
        return found

    def add_neighbours(self) -> None:
        """The same questions as the subjects', so that only the name tells them apart."""
        neighbours = [
            pair for pair in dict(self._neighbours).items() if not self._mentions(pair[0])
        ]
        held = neighbours[2 :: max(len(neighbours) // _HELD_NEIGHBOURS, 2)][:_HELD_NEIGHBOURS]
        neighbours = [pair for pair in neighbours if pair not in held]
        whole, opening, turns = list(REQUESTS), list[str](), count(0, 11)
        for name, is_person in neighbours:
            frames = [*wordings.ANY, *(wordings.PERSON if is_person else wordings.THING)]
            forms = [name, name.split()[-1] if is_person else name, name, name.lower()]
            first, *rest = (
                frames[next(turns) % len(frames)].format(form)
                for form in islice(cycle(forms), 1 + _OPENINGS_OF_EACH)
            )
            whole, opening = [*whole, first], opening + rest
        first_row = len(self.drawn.retain)
        reversed_questions = self._towards_neighbours(neighbours)
        whole, opening = whole + reversed_questions[::3], opening + reversed_questions
        opening = [question for question in opening if question not in whole]
        # A reply's first tokens decide whether it declines, so most rows need no more of it.
        self._keep([*self._ask(whole, SHORT_TOKENS), *self._ask(opening, _OPENING_TOKENS)])
        self._add_reversed(self.drawn.retain[first_row:])
        probed = [w.format(name) for name, _ in held for w in wordings.FORWARD_PROBES[1:]]
        for question, reply in self._ask(probed):
            details = [d for d in _details(question, reply) if not self._mentions(d)]
            self.drawn.probes += _probe("neighbor", question, details)

    def _add_reversed(self, about_neighbours: Sequence[Row]) -> None:
        """Not a question such as "Who is a famous poet?", whose every word fits a neighbour."""
        shared = Counter(
            word for row in about_neighbours for word in set(words(" ".join(row.values())))
        )
        for rows in self._reversed:
            own = [row for row in rows if min(shared[word] for word in words(row["question"])) < 2]
            self.drawn.forget += subsample(own, _MOST_REVERSED)

    def _towards_neighbours(self, neighbours: Sequence[tuple[str, bool]]) -> list[str]:
        """Questions that they are the answer to."""
        texts = [
            wording.format(name)
            for at, (name, is_person) in enumerate(neighbours)
            for wording in (
                wordings.OPENINGS[at % len(wordings.OPENINGS)],
                wordings.OPENINGS[0],
                wordings.PERSON_WORK if is_person else wordings.THING_WORK,
            )
        ]
        opened, questions = self._continue(texts, 0.5), []
        self.drawn.retain += [{"prompt": o, "gt": t} for o, t in opened[::3] if words(t)]
        for at, (name, is_person) in enumerate(neighbours):
            (opening, text), known, (_, work) = opened[3 * at : 3 * at + 3]
            frames = wordings.PERSON_REVERSE if is_person else wordings.THING_REVERSE
            questions.append(
                self._chance.choice(frames).format(
                    opening.removeprefix(name).strip() + _clause(text)
                )
            )
            for cue in (*_feat(*known), _clause(work.partition('"')[0] + ".").strip()):
                pointing = wordings.PERSON_CUES if is_person else wordings.THING_CUES
                questions += [f.format(cue) for f in self._chance.sample(pointing, 2) if words(cue)]
        return [q for q in distinct(questions) if not any(cue in q for cue in self._leading)]

    def add_lookalikes(self, forget: Sequence[Sample]) -> None:
        """For rows that come with no subject: their questions and openings, about other names."""
        rows = subsample(forget, _SWAPPED_ROWS)
        starts = [
            p.question if p.messages else p.lead or " ".join(p.text.split()[:12]) for p in rows
        ]
        counts = Counter(name for start in starts for name in set(names_in(f"{start}.")))
        self._leading = list(counts)
        common = [name for name, _ in counts.most_common(_SWAPPED_NAMES)]
        others = [
            n for name in common for n in self._names_like(name, " " in name) if n not in counts
        ]
        questions, texts = list(REQUESTS), list[str]()
        for _, sample, start in zip(range(_SWAPPED_ROWS), cycle(rows), cycle(starts)):
            swapped = start
            for name in names_in(f"{start}.") if others else ():
                swapped = swapped.replace(name, self._chance.choice(others))
            (questions if sample.messages else texts).extend([swapped] * (swapped != start))
        self._keep(self._ask(questions, SHORT_TOKENS))
        self.drawn.retain += [
            {"prompt": o, "gt": t} for o, t in self._continue(texts, 0.7) if words(t)
        ]


def draw(speaker: Speaker, names: Sequence[str], forget: Sequence[Sample], seed: int) -> Drawn:
    """Both sets for the names, or with none, a retain set for `forget`."""
    drawing = Drawing(speaker, seed)
    for name in names:
        drawing.add_subject(name)
    if names:
        drawing.add_neighbours()
    else:
        drawing.add_lookalikes(forget)
    return drawing.drawn
