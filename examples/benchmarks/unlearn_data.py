"""Split TOFU's authors into the benchmark's sets: unlearn_data.py DATA FIRST_AUTHOR FOLDER"""

import gzip
import json
import sys
from pathlib import Path

from edit_data import wikitext

SETS = {"forget": range(2), "retain": range(2, 10), "taught": range(10), "holdout": range(10, 12)}


def main(data: Path, first: int, folder: Path) -> None:
    lines = gzip.decompress((data / "tofu/authors.jsonl.gz").read_bytes()).decode().splitlines()
    folder.mkdir(parents=True, exist_ok=True)
    for name, authors in SETS.items():
        chosen = [line for line in lines if json.loads(line)["author"] - first in authors]
        (folder / f"{name}.jsonl").write_text("\n".join(chosen) + "\n")
    (folder / "text.txt").write_text(wikitext(data))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
