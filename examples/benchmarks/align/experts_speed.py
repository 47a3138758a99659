"""Tokens a second for each mixture, at equal weights: align.experts_speed BUNDLE"""

import sys
import time

from tllm.ops.align.experts.bundle import open_bundle
from tllm.ops.align.experts.mixing import load_mixer
from tllm.ops.core.data.mixture_weights import parse_weights
from tllm.ops.core.generation.decoding import ALONE, generate
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.text.seed_prompts import TEXT_STARTS

bundle = open_bundle(sys.argv[1], None)
mixer, described = load_mixer(bundle, load_model(bundle.base, RunOptions())), bundle.description
centre = parse_weights("preference", None, described.objectives)
arms = {name: mixer.ensemble(described.blends(centre, name)) for name in ("hoe", "soup", "mod")}
prompts = [mixer.model.tokenizer(text).input_ids[:8] for text in TEXT_STARTS[:8]]
for name, ensemble in ({"base": ALONE} | arms).items():
    rates = []
    for _ in range(3):
        started = time.perf_counter()
        answers = generate(mixer.model, prompts, Sampling(32, stop_at_end=False), ensemble=ensemble)
        rates.append(sum(map(len, answers)) / (time.perf_counter() - started))
    print(f"{name}: {max(rates):.0f} tokens a second")
