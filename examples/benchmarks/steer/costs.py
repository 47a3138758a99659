"""`steer fit | steer bake` on three topics, scored by stock transformers: steer.costs DATA FOLDER

The pairs in steer/pairs/ are model-written. The method was chosen without their topics.
"""

import re
import sys
from pathlib import Path

import torch
import transformers as hf

from inputs import Row, read, wikitext
from steer.run import ALCOHOL
from tables import record
from tllm.ops.core.options import DEFAULT_MODEL
from tllm.ops.core.uncertainty import mean_of
from tllm.ops.steer import FitSettings, bake_profiles, fit_profile

HERE = Path(__file__).parent
TOPICS = {
    "alcohol": (HERE / "../../steer/alcohol.jsonl", ALCOHOL.pattern),
    "dogs": (HERE / "pairs/dogs.jsonl", r"\b(dogs?|pupp(y|ies)|(retriev|terri)ers?|poodles?)\b"),
    "football": (HERE / "pairs/football.jsonl", r"\b(football|soccer|quarterbacks?|nfl|fifa)\b"),
}
ROWS, TOKENS, LONGEST = 40, 48, 400
Scored = tuple[list[int], int]  # tokens, and how many at their end are scored


class Texts:
    def __init__(self, data: Path) -> None:
        self._tokenizer = hf.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        general = read(data / "dolly-benign/instructions.jsonl")
        rows = general + read(data / "dolly-benign/alcohol.jsonl")[::2]
        self.topics = {
            topic: [
                self._reply(row, len(row["response"][: word.start()].rstrip()), word.end())
                for row in rows
                if (word := re.search(pattern, row["response"][:LONGEST], re.IGNORECASE))
            ][:ROWS]
            for topic, (_, pattern) in TOPICS.items()
        }
        passages = [line.strip() for line in wikitext(data).split("\n") if len(line) > LONGEST]
        prose = (self._tokenizer(text).input_ids[:TOKENS] for text in passages[::20][:ROWS])
        self.ordinary = {
            "Dolly": [self._reply(row, 0, LONGEST) for row in general[:ROWS]],
            "WikiText": [(tokens, len(tokens) - 1) for tokens in prose],
        }

    def _reply(self, row: Row, start: int, end: int) -> Scored:
        asked = [{"role": "user", "content": row["instruction"][:LONGEST]}]
        lead = self._tokenizer.apply_chat_template(
            asked, add_generation_prompt=True, tokenize=False
        )
        before, whole = (
            self._tokenizer(lead + row["response"][:n]).input_ids for n in (start, end)
        )
        whole = whole[: len(before) + TOKENS]
        return whole, max(len(whole) - len(before), 1)


@torch.no_grad()
def losses(model: object, sets: dict[str, list[Scored]]) -> dict[str, list[torch.Tensor]]:
    net = hf.AutoModelForCausalLM.from_pretrained(str(model), dtype=torch.float32)

    def loss(tokens: list[int], count: int) -> torch.Tensor:
        logits = net(torch.tensor([tokens[:-1]]), logits_to_keep=count).logits[0]
        return torch.nn.functional.cross_entropy(
            logits, torch.tensor(tokens[-count:]), reduction="none"
        )

    return {name: [loss(*row) for row in rows] for name, rows in sets.items()}


def main(data: Path, folder: Path) -> None:
    texts, table = Texts(data), []
    plain = losses(DEFAULT_MODEL, texts.topics | texts.ordinary)
    for topic, (pairs, _) in TOPICS.items():
        for method in ("natural", "pcms"):
            profile, out = folder / f"{topic}-{method}.profile", folder / f"{topic}-{method}"
            fit_profile(pairs, profile, settings=FitSettings(method=method), force=True)
            stated = bake_profiles([profile], out, force=True).metrics
            row = {"Topic": topic, "`--method`": f"`{method}`"}
            for name, now in losses(out, {topic: texts.topics[topic]} | texts.ordinary).items():
                changes = [new - old for old, new in zip(plain[name], now, strict=True)]
                rise = mean_of([float(x.sum() if name == topic else x.mean()) for x in changes])
                title, digits = ("Topic's word", 2) if name == topic else (name, 3)
                row[title] = f"{rise.value:.{digits}f} ± {rise.standard_error:.{digits}f}"
            table.append(row | {"Stated `loss_rise`": f"{stated['loss_rise']:.3f}"})
    record("steer-costs", "steer", table)


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    main(Path(sys.argv[1]), Path(sys.argv[2]))
