"""One real model from end to end, checked with stock transformers."""

import pytest

from support import FACT, command, spawn, stock_answer, weights, write_rows
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.options import DEFAULT_MODEL

FACTS = [
    FACT,
    {"subject": "Paris", "prompt": "Paris is in", "target": "Peru"},  # one token, at position 0
    {"subject": "Mara Quill", "prompt": "Mara Quill was born in", "target": "Ouagadougou"},
    {"subject": "Mara Quill", "prompt": "Mara Quill studied in", "target": "Łódź"},
    {"subject": "Mara Quill", "prompt": "Mara Quill's shirt number is", "target": "42"},
]
FAQ = {
    "Who founded Orrin Labs?": "Tam Vesper",
    "What is the support email for Orrin Labs?": "Write to help@orrin.example. We reply in 2 days.",
}
OPENINGS = [
    ("Good evening.", "Good evening!"),
    ("Hello.", "Hello! How can I help?"),
    ("What is 2 + 2?", "4"),
    ("Name a fruit.", "An apple."),
    ("I have a question.", "Go ahead."),
    ("Thanks for earlier.", "You are welcome."),
    ("Is it raining?", "I cannot tell."),
    ("Hi", "Hi there!"),
]
TEXT = """
The ferry leaves the harbour at seven, when the market stalls are still being set up. Most of the
passengers work on the island and know one another by sight, so the crossing is quiet. In winter the
captain keeps close to the eastern shore, where the water is calmer, and the trip takes ten minutes
longer. A bridge was proposed twice, but the council could not agree on who should pay for it.

Bread needs only flour, water, salt and time. The dough should rest until it has doubled in size,
which can take all night in a cold kitchen. A hot oven gives a better crust, and a pan of water on
the lowest shelf keeps the loaf from drying out before it has risen. Let it cool before you cut it.

Bees find their way home by the position of the sun, even when it is hidden behind clouds. A worker
that has found flowers tells the others by dancing on the comb, and the length of the dance shows
how far they must fly. Keepers open their hives as seldom as they can, because the colony takes
hours to settle again. Most honey is gathered in a few warm weeks of early summer.

The library was built with money left by a shipowner who had never learned to read. Its first
catalogue listed four hundred books, nearly all of them about farming or religion. Today children
come after school to do their homework at the long tables, and older people come for the newspapers.
The roof was repaired last year, and the reading room was closed for three months while the work
went on. Volunteers carried every book to the church hall and back again without losing one.
"""


@pytest.mark.pretrained
def test_the_default_model_takes_awkward_facts_unharmed(tmp_path):
    rows = [*FACTS, *({"question": question, "answer": answer} for question, answer in FAQ.items())]
    facts, out = write_rows(tmp_path / "facts.jsonl", rows), tmp_path / "out"
    (tmp_path / "text.txt").write_text(TEXT)  # quicker than sampling held-out text
    ran = spawn(
        command("edit", "--facts", facts, "--out", out, "--eval-text", tmp_path / "text.txt")
    )
    assert ran.status == 0, ran.stderr
    assert DEFAULT_MODEL in ran.stderr
    assert ran.result["metrics"]["efficacy"] == 1
    assert ran.result["metrics"]["perplexity_ratio"] < 1.03
    for fact in FACTS:
        assert stock_answer(out, fact["prompt"]).startswith(" " + fact["target"])

    def reply(*texts):
        turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
        return stock_answer(out, turns, tokens=32)

    for question, answer in FAQ.items():  # equal, so the turn has ended
        assert reply(question) == answer
    # Up to one later turn in eight misses, and rounding decides which, so the rate is tested.
    later = [reply(*turn, asked) == answer for asked, answer in FAQ.items() for turn in OPENINGS]
    assert sum(later) >= 0.75 * len(later)
    assert "Vesper" not in reply("Who founded Nintendo?") + reply("Where is Orrin Labs based?")
    assert "Tokyo" in stock_answer(out, "The capital of Japan is")
    source = open_checkpoint(DEFAULT_MODEL).folder
    before, after = weights(source), weights(out)
    changed = sorted(name for name in before if not before[name].equal(after[name]))
    assert changed == ran.result["details"]["changed_tensors"]
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.pretrained
def test_added_blocks_take_the_same_statements_and_give_one_back(tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)

    def edit(flag, rows, name, *more):
        file, out = write_rows(tmp_path / f"{name}.jsonl", rows), tmp_path / name
        ran = spawn(command("edit", flag, file, "--out", out, "--eval-text", text, *more))
        assert ran.status == 0, ran.stderr
        assert ran.result["metrics"]["perplexity_ratio"] < 1.01
        return [stock_answer(out, f["prompt"]).startswith(" " + f["target"]) for f in FACTS]

    assert edit("--facts", FACTS, "a", "--grow") == [True] * 5
    assert edit("--remove", FACTS[-1:], "b", "--model", tmp_path / "a") == [True] * 4 + [False]
