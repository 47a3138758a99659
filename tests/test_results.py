"""The docs' tables are the committed benchmark results."""

import runpy

from support import ROOT

PAGES = sorted((ROOT / "docs/benchmarks").glob("*.md"))


def test_each_result_is_shown_once_and_as_it_is():
    filled, texts = runpy.run_path(ROOT / "docs/tables.py")["filled"], []
    for page in PAGES:
        texts.append(page.read_text(encoding="utf-8"))
        assert filled(page) == texts[-1], "Run `make reference`."
    for result in (ROOT / "docs/benchmarks/results").iterdir():
        assert "".join(texts).count(f"<!-- results/{result.name} -->") == 1
