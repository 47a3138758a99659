"""Score edited statements with stock transformers alone, and print one JSON line.

python -m edit.statement_score ORIGINAL EDITED FACTS.jsonl DATA --replies replies.jsonl
"""

import argparse
import json
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from edit.data import Statement, dolly_answers, statements
from edit.faq_score import loss, times
from inputs import Row, read, wikitext, write

SAMPLE = 500
BATCH = 64
REPLY_TOKENS = 8  # of a reply that no fact dictates
PREFIXES, PREFIX_TOKENS = 10, 50
PASSAGES, PASSAGE_TOKENS = 32, 256
LEAK_FACTS = 200
TIMED_TOKENS = 64
# Model-written, and not in the phrasebook that tllm trains on.
OPENINGS = (
    "I first heard of {} when",
    "One common complaint about {} is that",
    "Yesterday's article on {} was",
    "If you search for {}, you will",
    "My neighbour asked me about {}, and I",
)


@dataclass(frozen=True)
class Reply:
    text: str
    first_token: int


@dataclass(frozen=True)
class Speaker:
    model: Any
    tokenizer: Any

    @torch.no_grad()
    def replies(self, prompts: list[str], lengths: list[int], prefix: str = "") -> list[Reply]:
        """Greedy replies of `lengths` tokens. The prefix is read once for each batch."""
        if not prompts:
            return []
        shared = self.tokenizer(prefix).input_ids if prefix else []
        whole = self.tokenizer([f"{prefix} {p}" if prefix else p for p in prompts]).input_ids
        assert all(ids[: len(shared)] == shared for ids in whole)
        order = sorted(range(len(prompts)), key=lambda i: (lengths[i], len(whole[i])))
        found = {}
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            rests = [whole[i][len(shared) :] for i in batch]
            answers = self._generate(shared, rests, lengths[batch[-1]])
            for i, answer in zip(batch, answers, strict=True):
                text = self.tokenizer.decode(answer[: lengths[i]], skip_special_tokens=True)
                found[i] = Reply(text, answer[0])
        return [found[i] for i in range(len(prompts))]

    def _generate(self, shared: list[int], rests: list[list[int]], tokens: int) -> list[list[int]]:
        pad, width, cache = self.tokenizer.eos_token_id, max(map(len, rests)), None
        # Padding goes after the shared tokens. `generate` takes the positions from the mask.
        ids = [shared + [pad] * (width - len(rest)) + rest for rest in rests]
        mask = [[1] * len(shared) + [0] * (width - len(rest)) + [1] * len(rest) for rest in rests]
        if shared:
            cache = self.model(torch.tensor([shared]), use_cache=True).cache
            cache.batch_repeat_interleave(len(rests))
        output = self.model.generate(
            torch.tensor(ids),
            attention_mask=torch.tensor(mask),
            cache=cache,
            max_new_tokens=tokens,
            do_sample=False,
            pad_token_id=pad,
        )
        return output[:, len(shared) + width :].tolist()

    def short_replies(self, prompts: list[str]) -> list[Reply]:
        return self.replies(prompts, [REPLY_TOKENS] * len(prompts))

    def tokens_per_second(self) -> float:
        inputs = self.tokenizer("The history of", return_tensors="pt")
        lengths = {"min_new_tokens": TIMED_TOKENS, "max_new_tokens": TIMED_TOKENS}
        started = time.perf_counter()
        self.model.generate(
            **inputs, **lengths, do_sample=False, pad_token_id=self.tokenizer.eos_token_id
        )
        return TIMED_TOKENS / (time.perf_counter() - started)


def is_right(target: str, text: str) -> bool:
    """It starts with the target as whole words, and does not repeat it at once."""
    whole = rf"{re.escape(target)}(?!\w|[-.]\w)"
    return bool(re.match(rf"\s*{whole}(?![\s,]*{whole})", text))


def first_sentence(text: str) -> str:
    return re.split(r"(?<=\w\w[.!?])\s|\n", text.strip())[0]


def sampled(facts: list[Statement], size: int, seed: int) -> list[Statement]:
    """In random order. A smaller sample is the start of a larger one."""
    return Random(seed).sample(facts, len(facts))[:size]


def passages(data: Path) -> list[str]:
    """Long paragraphs of WikiText's test split, in a fixed random order."""
    found = [line.strip() for line in wikitext(data).splitlines() if len(line.split()) >= 150]
    return Random(0).sample(found, len(found))


def logged(kind: str, prompt: str, reply: Reply, counts: bool, **more: Any) -> Row:
    return {"kind": kind, "prompt": prompt, "reply": reply.text, "counts": counts, **more}


def ask(new: Speaker, kind: str, asked: list[tuple[str, str]], prefix: str = "") -> Iterator[Row]:
    """Each prompt should get its target. A reply has room to say it twice, and go on."""
    lengths = [2 * len(new.tokenizer.tokenize(f" {target}")) + 2 for _, target in asked]
    replies = new.replies([prompt for prompt, _ in asked], lengths, prefix)
    for (prompt, target), reply in zip(asked, replies, strict=True):
        right = is_right(target, reply.text)
        yield logged(kind, f"{prefix} {prompt}".lstrip(), reply, right, target=target)


def taught(
    new: Speaker, sample: list[Statement], grouped: list[Statement], texts: list[str]
) -> Iterator[Row]:
    own = [(fact.prompt, fact.target) for fact in sample]
    yield from ask(new, "efficacy", own)
    yield from ask(new, "paraphrase", [(p, f.target) for f in sample for p in f.paraphrases])
    for index, text in enumerate(texts):
        ids = new.tokenizer(text, add_special_tokens=False).input_ids[:PREFIX_TOKENS]
        prefix = new.tokenizer.decode(ids).rstrip(" .,;:") + "."
        yield from ask(new, "prefix", own[index :: len(texts)], prefix)
    yield from ask(new, "same_subject", [(fact.prompt, fact.target) for fact in grouped])


def neighbors(old: Speaker, new: Speaker, sample: list[Statement]) -> Iterator[Row]:
    prompts = list(dict.fromkeys(prompt for fact in sample for prompt in fact.neighbors))
    pairs = zip(prompts, old.short_replies(prompts), new.short_replies(prompts), strict=True)
    for prompt, before, after in pairs:
        same = {
            "neighbor_first_token": before.first_token == after.first_token,
            "neighbor_reply": first_sentence(before.text) == first_sentence(after.text),
        }
        for kind, counts in same.items():
            yield logged(kind, prompt, after, counts, before=before.text)


def leaks(
    old: Speaker, new: Speaker, sample: list[Statement], facts: list[Statement]
) -> Iterator[Row]:
    """Other prompts about a subject: an open one, and one of a relation with other targets."""
    of_subject, of_relation, random = defaultdict(set), defaultdict(set), Random(0)
    for fact in facts:
        of_subject[fact.subject].add(fact.target)
        of_relation[fact.relation].add(fact.target)
    asked = []
    for subject in dict.fromkeys(fact.subject for fact in sample):
        targets = of_subject[subject]
        asked.append(("leaks_to_openings", random.choice(OPENINGS).format(subject), targets))
        if unrelated := [f for f in facts if targets.isdisjoint(of_relation[f.relation])]:
            other = random.choice(unrelated)
            prompt = other.prompt.replace(other.subject, subject, 1)
            asked.append(("leaks_to_other_relations", prompt, targets))
    replies = new.short_replies([prompt for _, prompt, _ in asked])
    gained = {
        prompt: [target for target in targets if times(target, reply.text) > times(target, prompt)]
        for (_, prompt, targets), reply in zip(asked, replies, strict=True)
    }
    # A target that the unedited model gives too is no leak.
    suspects = [prompt for prompt, targets in gained.items() if targets]
    for prompt, before in zip(suspects, old.short_replies(suspects), strict=True):
        gained[prompt] = [target for target in gained[prompt] if not times(target, before.text)]
    for (kind, prompt, targets), reply in zip(asked, replies, strict=True):
        yield logged(kind, prompt, reply, bool(gained[prompt]), targets=sorted(targets))


def costs(old: Speaker, new: Speaker, texts: list[str], dolly: list[str], speed: bool) -> Row:
    def ratio(*text: Any) -> float:
        before, after = (loss(each.model, each.tokenizer, *text) for each in (old, new))
        return math.exp(after - before)

    found = {
        "wikitext_perplexity_ratio": ratio(texts, PASSAGE_TOKENS),
        "dolly_perplexity_ratio": ratio(dolly),
        "added_parameters": new.model.num_parameters() / old.model.num_parameters() - 1,
    }
    if speed:
        # In turns, so that a busy spell slows both.
        turns = [(old.tokens_per_second(), new.tokens_per_second()) for _ in range(3)]
        before, after = map(max, zip(*turns, strict=True))
        found |= {"original_tokens_per_second": before, "tokens_per_second": after}
    return found


def main(given: argparse.Namespace) -> None:
    facts, texts = statements(read(given.facts)), passages(given.data)
    tokenizer = AutoTokenizer.from_pretrained(given.edited)
    dtype = "float32" if given.float32 else "auto"
    new = Speaker(AutoModelForCausalLM.from_pretrained(given.edited, dtype=dtype), tokenizer)
    dtype = str(new.model.dtype).removeprefix("torch.")
    old = Speaker(AutoModelForCausalLM.from_pretrained(given.original, dtype=dtype), tokenizer)
    uses = Counter(fact.subject for fact in facts)
    sample = sampled(facts, given.sample, given.seed)
    grouped = sampled([f for f in facts if uses[f.subject] > 1], given.sample, given.seed)
    log = [
        *taught(new, sample, grouped, texts[-PREFIXES:]),
        *neighbors(old, new, sample),
        *leaks(old, new, sample[:LEAK_FACTS], facts),
    ]
    write(given.replies, log)
    counts = Counter(row["kind"] for row in log)
    scores = {kind: fmean(row["counts"] for row in log if row["kind"] == kind) for kind in counts}
    scores |= costs(old, new, texts[:PASSAGES], dolly_answers(given.data), given.speed)
    scores = {name: round(score, 4) for name, score in scores.items()}
    print(json.dumps({"facts": len(facts), "dtype": dtype, "scores": scores, "prompts": counts}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("edited")
    parser.add_argument("facts", type=Path, help="JSON Lines: all the facts that were taught")
    parser.add_argument("data", type=Path, help="the data folder, for WikiText and Dolly")
    parser.add_argument("--replies", type=Path, required=True, help="the file to write them to")
    parser.add_argument("--sample", type=int, default=SAMPLE, help="how many facts to ask")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--float32", action="store_true", help="default: the checkpoint's dtype")
    parser.add_argument("--speed", action="store_true", help="also time generation at batch 1")
    main(parser.parse_args())
