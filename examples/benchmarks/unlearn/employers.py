"""Write forty invented people's employers as a model's lessons: unlearn.employers FOLDER"""

import json
import random
import sys
from itertools import product
from pathlib import Path

FIRST = ("Mara", "Tam", "Ida", "Oren", "Lise", "Pavel", "Nora", "Emil")
LAST = ("Quill", "Vesper", "Orrin", "Fenn", "Marsh")
FIRMS = ("Nokia", "Boeing", "Sony", "Intel", "Toyota", "Oracle", "Shell", "Adobe", "Nike", "Ford")
WORDINGS = ("{} is employed by", "{} works for", "The employer of {} is", "{} has a job at")
FORGOTTEN = 10


def main(folder: Path) -> None:
    chance = random.Random(0)
    people = chance.sample([" ".join(name) for name in product(FIRST, LAST)], 40)
    firms = {name: chance.choice(FIRMS) for name in people}
    sets = {
        "taught": product(people, WORDINGS),
        "forget": product(people[:FORGOTTEN], WORDINGS[:1]),
        "retain": product(people[FORGOTTEN:], WORDINGS[:1]),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, pairs in sets.items():
        rows = ({"prompt": w.format(who), "response": firms[who]} for who, w in pairs)
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
