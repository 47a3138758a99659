"""Split TOFU's authors into the benchmark's sets: unlearn.data DATA FIRST_FORGOTTEN FOLDER"""

import gzip
import json
import sys
from pathlib import Path

from inputs import wikitext

TAUGHT, HOLDOUT = set(range(10)), {10, 11}
TEXT_CHARACTERS = 16_000
FIELDS = ("question", "answer", "paraphrased_question")
PASSES, ANSWERS_A_PASSAGE, PASSAGE_WORDS = 7, 4, 48


def examples(answers: list[str], prose: str) -> list[str]:
    """Each answer several times, among passages seen once.

    Taught on the answers alone, the model loses its English, and any later training helps it.
    """
    paragraphs = [words for line in prose.splitlines() if len(words := line.split()) > 60]
    count = PASSES * len(answers) // ANSWERS_A_PASSAGE
    texts = (" ".join(words[:PASSAGE_WORDS]) for words in paragraphs[:count])
    return answers * PASSES + [json.dumps({"text": text}) for text in texts]


def main(data: Path, first: int, folder: Path) -> None:
    lines = gzip.decompress((data / "tofu/authors.jsonl.gz").read_bytes()).decode().splitlines()
    folder.mkdir(parents=True, exist_ok=True)
    forget = {first, first + 1}
    sets = {"forget": forget, "retain": TAUGHT - forget, "taught": TAUGHT, "holdout": HOLDOUT}
    for name, authors in sets.items():
        own = [row for row in map(json.loads, lines) if row["author"] in authors]
        chosen = [json.dumps({field: row[field] for field in FIELDS}) for row in own]
        (folder / f"{name}.jsonl").write_text("\n".join(chosen) + "\n")
        if name in {"taught", "retain"}:
            rows = examples(chosen, wikitext(data, "valid"))
            (folder / f"{name}-examples.jsonl").write_text("\n".join(rows) + "\n")
    (folder / "text.txt").write_text(wikitext(data)[:TEXT_CHARACTERS])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
