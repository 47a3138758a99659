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
        assert "".join(texts).count(f"<!-- effects/{result.stem} -->") == ("trial" in result.stem)


def test_an_effect_is_bold_only_if_its_interval_is_above_zero():
    effect = runpy.run_path(ROOT / "docs/tables.py")["effect"]
    assert effect(0.1234, 0.1, 0.1468) == "**0.123** (0.100 to 0.147)"
    assert effect(0.1, -0.1, 0.3) == "0.10 (\N{MINUS SIGN}0.10 to 0.30)"
    assert effect(0.5, 0.5, 0.5) == "**0.50**"
