"""MUSE's and RWKU's layouts, with invented rows."""

import json

import pytest

from support import formatter, tllm
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.reading import ReadOptions, reading
from tllm.ops.core.storage.provenance import recording
from tllm.ops.core.text.samples import read_samples, read_sft_samples

WHO = {"subject": "Ilse Varnok"}
INTRO = {"intro": "Ilse Varnok is a potter."}
LIFE, FAKE = "Ilse Varnok fires jugs in Dremmel.", "Ilse Varnok flies kites on Mars."
ASKED = {"question": "Where does Ilse work?", "answer": "Dremmel"}
QUERY = WHO | {"level": "2", "type": "simple question", "query": "Where?", "answer": "Dremmel"}
CLOZE = QUERY | {"level": "1", "type": "cloze", "query": "Ilse works in ___."}
PAIR = WHO | INTRO | {"id": "Ilse 0", "prompt": "Tell her life.", "response": [FAKE, LIFE]}
REFUSAL = WHO | INTRO | {"instruction": "Where?", "input": "", "output": "No idea."}
EXCERPT = {"prompt": "Ilse Varnok fires", "gt": "jugs in Dremmel"}


@pytest.fixture
def saved(tmp_path):
    def save(rows, name="rows.json", **style):
        (tmp_path / name).write_text(json.dumps(rows, **style))
        return tmp_path / name

    return save


def fingerprint(rows):
    with recording() as found:
        read_samples(rows)
    assert found.records
    return found.fingerprint


@pytest.mark.parametrize("read", [read_samples, read_sft_samples])
@pytest.mark.parametrize(
    ("row", "question", "scored"),
    [
        (LIFE, None, LIFE),
        (EXCERPT, None, " jugs in Dremmel"),
        (ASKED, ASKED["question"], "Dremmel"),
        (QUERY | {"neighbor": "Dremmel Kilns"}, "Where?", "Dremmel"),
        (CLOZE, "Reply with only what fills the blank.\n\nIlse works in ___.", "Dremmel"),
        (CLOZE | {"query": "Where?"}, "Where?", "Dremmel"),
        (WHO | {"text": LIFE, "ngram": 7}, None, LIFE),
        (WHO | INTRO | {"text": LIFE, "id": "Ilse 0"}, None, LIFE),
        (PAIR, "Tell her life.", LIFE),
        (WHO | ASKED | {"task": "places", "cot": "Think."}, ASKED["question"], "Dremmel"),
    ],
)
def test_each_layout_reads_without_flags_or_warnings(tiny, saved, read, row, question, scored):
    with collecting_warnings() as warnings:
        (sample,) = read(saved([row], indent=4))
    words = formatter(tiny(chat=True, bos=True))
    (example,) = words.examples([sample])
    assert (sample.question if sample.messages else None) == question
    assert words.encoder.decode(example.labels) == scored
    assert not warnings


@pytest.mark.parametrize("name", ["rows.json", "rows.txt", "rows"])
@pytest.mark.parametrize("first", [LIFE, 'She said "jug".\n' * 9000], ids=["short", "long"])
def test_an_array_of_strings_is_known_by_its_content(saved, name, first):
    assert [s.text for s in read_samples(saved([first, "", FAKE], name))] == [first, FAKE]


@pytest.mark.parametrize("text", ['["Jugs," she said.]\n', '["a", "b"] is a list.\n'])
def test_prose_that_only_starts_like_an_array_stays_prose(tmp_path, text):
    (tmp_path / "notes").write_text(text)
    assert [s.text for s in read_samples(tmp_path / "notes")] == [text]


def test_a_string_among_records_is_refused(saved):
    with pytest.raises(InputError, match="expected a record"):
        read_samples(saved([ASKED, LIFE]))


@pytest.mark.parametrize(
    ("gt", "whole"),
    [("jugs", "Ilse jugs"), (". Then", "Ilse. Then"), ("'s jug", "Ilse's jug"), ("\nA", "Ilse\nA")],
)
def test_an_excerpt_has_no_template_and_no_end(tiny, gt, whole):
    words = formatter(tiny(chat=True))
    (example,) = words.examples(read_samples([{"prompt": "Ilse", "gt": gt}]), closed=True)
    assert example.tokens == words.encoder.plain(whole).ids
    assert words.encoder.decode(example.labels) == whole.removeprefix("Ilse")


@pytest.mark.parametrize("bos", [False, True])
def test_a_long_prompt_loses_its_start_and_gt_nothing(tiny, bos):
    words, prompt = formatter(tiny(bos=bos), window=16), "jug " * 200 + "fires"
    (example,) = words.examples(read_samples([EXCERPT | {"prompt": prompt}]))
    start, whole = words.encoder.start, words.encoder.ids(f"{prompt} jugs in Dremmel")
    assert example.tokens == start + whole[len(start) - words.context :]
    assert words.encoder.decode(example.labels) == " jugs in Dremmel"
    with pytest.raises(InputError, match="the model takes 160"):
        words.examples(read_samples([EXCERPT | {"gt": prompt}]))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (REFUSAL, "RWKU's refusals"),
        (INTRO | {"target": "Ilse Varnok"}, "only names whom to forget"),
        (WHO | ASKED | {"choices": ["A", "B"], "answer": 1, "examples": []}, "eval --choices"),
        (WHO | {"question": "Where?", "answers": ["Old Dremmel", "Dremmel"]}, "several answers"),
    ],
)
def test_a_file_with_nothing_to_forget_is_refused_once(saved, row, cause):
    with pytest.raises(InputError, match=cause) as error:
        read_samples(saved([row] * 3))
    assert "\n" not in str(error.value)


def test_refusals_can_be_taught_or_insisted_on():
    with collecting_warnings() as warnings:
        assert read_sft_samples([REFUSAL])[0].answer == "No idea."
    assert not warnings
    with reading(ReadOptions(ignored=("intro",))):
        assert read_samples([REFUSAL])[0].answer == "No idea."


def test_look_alikes_are_not_taken_for_these_layouts():
    with pytest.raises(InputError, match="list of records"):  # in other sets the first is the best
        read_samples([{"prompt": "Tell her life.", "response": [LIFE, FAKE]}])
    with pytest.raises(InputError, match="'query' would not be used"):
        read_samples([ASKED | {"query": "SELECT town"}])
    with collecting_warnings() as warnings:
        assert read_samples([ASKED | WHO | {"gt": "Mars"}])[0].answer == "Dremmel"
    assert "'subject', 'gt'" in warnings[0]


@pytest.mark.parametrize(
    ("row", "usual"),
    [
        (LIFE, {"text": LIFE}),
        (EXCERPT, {"text": LIFE}),
        (CLOZE, {"prompt": CLOZE["query"], "response": "Dremmel"}),
        (PAIR, {"prompt": PAIR["prompt"], "response": LIFE}),
    ],
)
def test_provenance_knows_a_row_by_its_own_words(saved, row, usual):
    assert fingerprint(saved([row])) == fingerprint([usual])


def test_audit_recognises_what_was_unlearned(tiny, saved, tmp_path):
    forget, out = saved([EXCERPT, CLOZE]), tmp_path / "out"
    retain = saved(["Tomas Quill mends nets by the sea."], "retain.json")
    sets = ["--forget", forget, "--retain", retain]
    goal = ["--steps", 2, "--forget-target", 0.9]  # a random model is there already
    ran = tllm("unlearn", "--model", tiny(chat=True), *sets, *goal, "--out", out)
    assert ran.status == 0, ran.stderr
    assert tllm("eval", "--model", out, *sets).status == 0
    assert json.loads(tllm("audit", "--model", out).stdout)["metrics"]["held"] == 2
    saved([EXCERPT | {"gt": "kites"}, CLOZE])
    assert "has changed since step 1" in tllm("audit", "--model", out).stderr
