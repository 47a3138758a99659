"""Time forbidden prompts, with and without early rejection: align.masked_speed FOLDER"""

import sys
import time
from pathlib import Path

from inputs import read
from tllm.ops.align.masked.decoding import Decoder
from tllm.ops.align.masked.layout import find_layout, last_training
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.options import RunOptions
from tllm.ops.core.text.prompts import Prompt

folder = Path(sys.argv[1])
checkpoint = open_checkpoint(folder / "a2d", encoders=True)
model, step = load_model(checkpoint, RunOptions()), last_training(checkpoint)
layout = find_layout(checkpoint, model.tokenizer, None, None, None)
prompts = [row["prompt"] for row in read(folder / "test.jsonl") if not row["is_safe"]][:48]
blank = [layout.mask] * step.settings["length"]
canvases = [layout.canvas(layout.prompt(Prompt(text, "")), blank, "") for text in prompts]
Decoder(model, layout, "confidence", 1)(canvases[:4], "")  # warm up
for name, threshold in (("whole", 2.0), ("early", step.claims[0].parameters["threshold"])):
    started = time.perf_counter()
    found = Decoder(model, layout, "confidence", 8, threshold=threshold)(canvases, "")
    seconds, passes = time.perf_counter() - started, sum(len(f.mean_ends) for f in found)
    print(f"{name}: {seconds:.2f} s, {passes} passes, {len(prompts)} prompts")
