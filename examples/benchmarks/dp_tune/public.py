"""Print BANKING77's test rows that are not training rows too: dp_tune.public DATA"""

import json
import sys
from pathlib import Path

from tllm.ops.core.storage.provenance import record_digests

if __name__ == "__main__":
    folder = Path(sys.argv[1]) / "banking77"
    train, test = ((folder / f"{n}.jsonl").read_text().splitlines() for n in ("train", "test"))
    private = {record_digests(json.loads(line)) for line in train}
    print("\n".join(line for line in test if record_digests(json.loads(line)) not in private))
