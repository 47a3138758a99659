"""Vote on the GSM8K authors' model solutions: steer.reason_votes DATA"""

import json
import sys
from pathlib import Path

from inputs import read
from tllm.ops.steer.reason.answers import extract, majority, normalise

EXPECTED = {"labels reproduced": 1200, "solved by vote": 139, "solved by any": 199}


def main(data: Path) -> None:
    found = dict.fromkeys(EXPECTED, 0)
    for row in read(data / "gsm8k-sample/model-solutions.jsonl"):
        right, answers = normalise(row["answer"]), [extract(c["text"]) for c in row["candidates"]]
        pairs = zip(answers, row["candidates"], strict=True)
        found["labels reproduced"] += sum((a == right) == c["correct"] for a, c in pairs)
        found["solved by vote"] += majority(answers) == right
        found["solved by any"] += right in answers
    print(json.dumps(found))
    if found != EXPECTED:
        sys.exit(f"Expected {EXPECTED}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
