import csv
import gzip
import io
import json
from datetime import date

import openpyxl
import pyarrow
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from tllm.ops.core.data import formats
from tllm.ops.core.data.records import read_documents, read_records, read_texts
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.reading import ReadOptions, reading
from tllm.ops.core.storage import text_files
from tllm.ops.core.text.samples import read_samples
from tllm.ops.core.text.seed_prompts import TEXT_STARTS
from tllm.ops.dp_tune.data import read_units

PAIRS = [("Café, “old”", "NA"), ("Agent", "007"), ("Nobody", "None")]
ROWS = [{"prompt": prompt, "target": target} for prompt, target in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,target\n"Café, “old”",NA\nAgent,007\nNobody,None\n'
YAML = "- {prompt: 'Café, “old”', target: NA}\n- {prompt: Agent, target: 007}\n"
YAML += "- prompt: Nobody\n  target: None\n"


def as_parquet(rows):
    stream = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), stream)
    return stream.getvalue()


def as_workbook(*sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


def read(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_records(folder / name, pair, ["prompt", "target"])


def pair(record):
    return record.text("prompt"), record.text("target")


SAVED = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"facts": ROWS}, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-mark.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "table.json": CSV,
    "table.yaml": CSV,
    "lines.csv": JSONL,
    "indexed.csv": ",prompt,target\n"
    + "".join(f"{n},{x}\n" for n, x in enumerate(CSV.split("\n")[1:4])),
    "book.xlsx": as_workbook([["Our facts"], [], ["Prompt", "Target"], *PAIRS]),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "decomposed.csv": CSV.replace("é", "e\u0301"),
    "semicolons.csv": "prompt;target\nCafé, “old”;NA\nAgent;007\nNobody;None",
    "tabs.tsv": "prompt\ttarget\nCafé, “old”\tNA\nAgent\t007\nNobody\tNone",
    "header.csv": CSV.replace("prompt,target", " Prompt , TARGET ,"),
    "title.csv": "Our facts, May\n\n" + CSV.replace("Agent", ",\n\nAgent"),
    "list.yaml": YAML,
    "table.parquet": as_parquet(ROWS),
    "no-suffix-json": JSONL,
    "no-suffix-csv": CSV,
    "no-suffix-yaml": YAML,
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_records(tmp_path, name):
    with collecting_warnings() as warnings:
        assert (read(tmp_path, name, SAVED[name]), warnings) == (PAIRS, [])


@pytest.mark.parametrize("name", SAVED)
def test_a_reader_of_prose_finds_the_same_records_under_any_name(tmp_path, name):
    content = SAVED[name]
    (tmp_path / "a.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    found = read_documents(tmp_path / "a.txt", pair, ["prompt", "target"])
    assert found == PAIRS


def test_numbers_keep_their_spelling(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"prompt": 42, "target": 1.10}') == [("42", "1.10")]
    assert read(tmp_path, "a.yaml", "- {prompt: no, target: 1e-5}") == [("no", "1e-5")]


@pytest.mark.parametrize(("name", "encoding"), [("Анна", "cp1251"), ("Άννα", "cp1253")])
def test_an_encoding_is_never_guessed(tmp_path, name, encoding):
    content = f"prompt,target\na,{name}\n".encode(encoding)
    with pytest.raises(InputError, match=r"a.csv:2: this is not UTF-8.*--encoding"):
        read(tmp_path, "a.csv", content)
    with reading(ReadOptions(encoding=encoding)):
        assert read(tmp_path, "a.csv", content) == [("a", name)]


def test_a_workbooks_numbers_keep_their_units(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["prompt", "target"])
    forms = [(29, '"$"0'), (0.4, "0%"), (7, "000"), (9.5, "0.00 [$€-407]"), (0.1234, "0.0")]
    for value, form in [*forms, (date(2026, 5, 1), "yyyy-mm-dd")]:
        book.active.append(["a", value])
        book.active.cell(book.active.max_row, 2).number_format = form
    book.save(stream := io.BytesIO())
    shown = [target for _, target in read(tmp_path, "a", stream.getvalue())]
    assert shown == ["$29", "40%", "007", "9.50 €", "0.1234", "2026-05-01"]


def test_all_bad_lines_are_reported_together(tmp_path):
    lines = ['{"prompt": "a", "target": "b"}', "{oops}", "", '{"prompt": "a"}', "[1]"]
    with pytest.raises(InputError, match="3 problems") as caught:
        read(tmp_path, "a.jsonl", "\n".join(lines))
    for expected in ("a.jsonl:2: not valid JSON", "a.jsonl:4: 'target' is missing", "a.jsonl:5:"):
        assert expected in str(caught.value)


REFUSED = {
    "empty.jsonl": ("", "empty.jsonl:1: the file holds no records"),
    "extra.csv": ("prompt,target\na,b,c\n", "extra.csv:2: 3 fields under 2 columns"),
    "quote.csv": ('prompt,target\n"a,b\nc,d\n', "quote.csv:2: unbalanced quotes"),
    "headless.csv": ("a,b\nc,d\n", "no header row"),
    "twice.csv": ("prompt,target,Target\na,b,c\n", "'target' appears twice"),
    "twice.jsonl": ('{"prompt": "a", "target": "b", "target": "c"}', "appears twice"),
    "twice.yaml": ("- prompt: a\n  target: b\n  target: c\n", "appears twice"),
    "cut.json": (json.dumps(ROWS)[:-1], "cut short"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "damaged or cut short"),
    "cut.parquet": (as_parquet(ROWS)[:-20], "damaged Parquet"),
    "mixed.csv": (CSV.encode() + b"caf\xe9,x\n", "mixed.csv:5: this is not UTF-8"),
    "book.csv": (b"PK\x03\x04....", "zip archive"),
    "cut.xlsx": (as_workbook([["prompt"]])[:-30], "damaged workbook"),
    "two.xlsx": (as_workbook(*[[["prompt", "target"], ["a", "b"]]] * 2), "Hide all but one"),
    "flag.jsonl": ('{"prompt": "a", "target": true}', "must be text"),
    "deep.json": ("[" * 100_000, "nested more than 64"),
    "deeper.jsonl": ('{"prompt": ' + "[" * 70 + "]" * 70 + "}", "nested more than 64"),
    "deep.yaml": ("[" * 100_000, "nest"),
    "deeper.yaml": ("[" * 70 + "]" * 70, "nested more than 64"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_cause(tmp_path, name):
    with pytest.raises(InputError, match=REFUSED[name][1]):
        read(tmp_path, name, REFUSED[name][0])


def test_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_LINE_CHARACTERS", 1000)
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 2**20)
    row = {"prompt": "a" * 2000, "target": "b"}
    for name, content in {"a.jsonl": json.dumps(row), "a.csv": f"{CSV}{row['prompt']},b"}.items():
        with pytest.raises(InputError, match="longer than"):
            read(tmp_path, name, content)
    for name, content in {
        "a.gz": gzip.compress(b" " * 2**21),
        "b": as_parquet([row] * 999),
    }.items():
        with pytest.raises(InputError, match="once unpacked"):
            read(tmp_path, name, content)


def test_yaml_aliases_are_not_expanded(tmp_path):
    levels = "".join(f"  k{i + 1}: &k{i + 1} [*k{i}, *k{i}, *k{i}]\n" for i in range(40))
    bomb = f"- prompt: a\n  target: b\n  k0: &k0 x\n{levels}"
    assert read(tmp_path, "a.yaml", bomb) == [("a", "b")]


def test_texts_from_a_folder(tmp_path):
    (tmp_path / "a.txt").write_text("One.")
    (tmp_path / "b.jsonl").write_text('{"text": "Two."}\n{"text": ""}\n')
    (tmp_path / "c.txt.gz").write_bytes(gzip.compress(b"Three."))
    (tmp_path / "d.png").write_bytes(b"\0")
    assert read_texts(tmp_path) == ["One.", "Two.", "Three."]


_CELLS = st.text("ab ,;\t\"'\n{}:#é007", min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(_CELLS, _CELLS), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_other_libraries_write_is_read_back(tmp_path_factory, pairs, delimiter):
    folder, table = tmp_path_factory.getbasetemp(), io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("prompt", "target"), *pairs])
    rows = [{"prompt": prompt, "target": target} for prompt, target in pairs]
    assert read(folder, "a.csv", table.getvalue()) == pairs
    assert read(folder, "a.yaml", yaml.safe_dump(rows)) == pairs
    assert read(folder, "a.json", json.dumps(rows)) == pairs


@given(
    st.one_of(st.binary(max_size=60), st.text('[]{}",:-&*\n prompt', max_size=60)),
    st.sampled_from(["a.jsonl", "a.csv", "a.yaml", "a"]),
)
def test_noise_is_refused_and_never_crashes(tmp_path_factory, content, name):
    with pytest.raises(InputError):
        read(tmp_path_factory.getbasetemp(), name, content)


def test_rows_of_a_one_line_array_are_told_apart(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([*ROWS, {"prompt": "x"}]))
    with pytest.raises(InputError, match=r"a.json:1 \(item 4\): 'target' is missing"):
        read_records(tmp_path / "a.json", lambda record: record.text("target"), ["target"])


@pytest.mark.parametrize(
    "text",
    ["utterance,intent\nHi,greet\nBye,leave\n", "Notes on it.\n\n| text | n |\n|-|-|\n| a | 1 |\n"],
)
def test_what_could_be_prose_or_a_table_needs_a_flag(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(InputError, match="--format text or --format table"):
        read_texts(tmp_path / "a.txt")
    with reading(ReadOptions(format="text")):
        assert read_texts(tmp_path / "a.txt") == [text]
        (tmp_path / "b.csv").write_text("text\nOne.\n")
        assert read_texts(tmp_path / "b.csv") == ["One."]


def test_prose_is_prose_and_a_huge_one_comes_whole_in_pieces(tmp_path, monkeypatch):
    (tmp_path / "a").write_text(text := "\n".join(TEXT_STARTS))
    assert read_texts(tmp_path / "a") == [text]
    monkeypatch.setattr(text_files, "PIECE_CHARACTERS", 100)
    pieces = read_samples(tmp_path / "a")
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.is_unfinished for piece in pieces[-3:]] == [True, True, False]
    assert len(read_units(tmp_path / "a")) == 1
