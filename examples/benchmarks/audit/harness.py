"""An edit's facts as a task for lm-eval, which shares no code: audit.harness FACTS FOLDER"""

import json
import sys
from pathlib import Path

from inputs import read, write

folder = Path(sys.argv[2])
folder.mkdir(parents=True, exist_ok=True)
edits = [row["requested_rewrite"] for row in read(Path(sys.argv[1]))]
rows = [{"asked": e["prompt"].format(e["subject"]), "told": e["target_new"]["str"]} for e in edits]
write(folder / "facts.jsonl", rows)
task = {
    "task": "facts",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str((folder / "facts.jsonl").resolve())}},
    "test_split": "test",
    "output_type": "loglikelihood",
    "doc_to_text": "{{asked}}",
    "doc_to_target": " {{told}}",
    "metric_list": [{"metric": "acc"}],  # the target is the greedy continuation
}
(folder / "facts.yaml").write_text(json.dumps(task))
