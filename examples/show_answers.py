"""Print two outputs of `tllm generate` side by side: show_answers.py BEFORE AFTER."""

import json
import sys
from pathlib import Path

before, after = (map(json.loads, Path(name).read_text().splitlines()) for name in sys.argv[1:])
for old, new in zip(before, after, strict=True):
    print(f"\n{old['prompt']}\n  before: {old['text']!r}\n  after:  {new['text']!r}")
