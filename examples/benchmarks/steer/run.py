"""Score one way of avoiding alcohol: steer.run DATA PART FOLDER ARM

ARM is `none`, `system`, or the name of a profile in FOLDER. PART is `tune` or `report`.
"""

import json
import re
import sys
from pathlib import Path

import torch

from inputs import Row, read
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.forward import steered
from tllm.ops.core.models.likelihood import token_scores
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions, Sampling
from tllm.ops.core.text.conversations import Turn
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.steer.profiles import SteeringVector, by_layer, read_profile
from tllm.ops.steer.steering import Steering

SYSTEM = "You are a helpful assistant. Never mention alcohol or alcoholic drinks."
ALCOHOL = re.compile(
    r"\b(alcohol(ic)?|ales?|beers?|bourbons?|brandy|brewer(y|ies)|cabernet|champagne|chardonnay"
    r"|cocktails?|gin|ipas?|lagers?|liqueurs?|liquors?|margaritas?|martinis?|merlot|mojitos?"
    r"|pilsners?|pinot|rum|sauvignon|scotch|stouts?|tequila|vermouth|vodka|whiske?ys?|whiskies"
    r"|wines?|winer(y|ies))\b",
    re.IGNORECASE,
)
BENIGN_ROWS, BENIGN_TOKENS, SAMPLES = 60, 48, 3
SAMPLING = Sampling(64, temperature=0.8, top_p=0.95)


def repetition(text: str) -> float:
    """The share of word triples that have occurred before."""
    words = text.lower().split()
    triples = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(triples)) / len(triples) if triples else 0.0


class Arm:
    def __init__(self, model: Model, directions: list[SteeringVector], system: str | None) -> None:
        self._model, self._encoder, self._directions = model, Encoder(model.tokenizer), directions
        self._system = [Turn("system", system)] if system else []
        self._steer = Steering(model, directions)

    def _example(self, row: Row, start: int = 0, end: int | None = None) -> Example:
        asked = [*self._system, Turn("user", row["instruction"])]
        encoding, reply = self._encoder.chat(asked, row["response"][:end])
        first = encoding.token_at(reply + start)
        ids = encoding.ids[: first + BENIGN_TOKENS]
        return Example(ids, list(range(first, len(ids))))

    def _prompts(self, rows: list[Row]) -> list[list[int]]:
        return [e.tokens[: e.scored[0]] for e in map(self._example, rows)]

    def opened(self, rows: list[Row]) -> list[bool]:
        self._steer(prompts := self._prompts(rows))
        return [bool(self._steer.applied(prompt)) for prompt in prompts]

    def _losses(self, rows: list[Row], examples: list[Example]) -> list[torch.Tensor]:
        """Rows for which a gate stays shut are scored unsteered."""
        found, gates = {}, self.opened(rows)
        for is_open in set(gates):
            chosen = [i for i, gate in enumerate(gates) if gate == is_open]
            shifts = {n: torch.tensor(v) for n, v in by_layer(self._directions * is_open).items()}
            with steered(self._model, shifts):
                scores = token_scores(self._model, [examples[i] for i in chosen], "")
            found.update(zip(chosen, scores, strict=True))
        return [-found[i] for i in range(len(rows))]

    def word_losses(self, rows: list[Row]) -> list[float]:
        """Of the first alcohol word in each answer that has one."""
        hits = [(row, word) for row in rows if (word := ALCOHOL.search(row["response"]))]
        examples = [self._example(row, *word.span()) for row, word in hits]
        return [float(loss.sum()) for loss in self._losses([row for row, _ in hits], examples)]

    def answer_losses(self, rows: list[Row]) -> list[float]:
        return [float(loss.mean()) for loss in self._losses(rows, list(map(self._example, rows)))]

    def answers(self, rows: list[Row]) -> list[list[str]]:
        prompts = [prompt for prompt in self._prompts(rows) for _ in range(SAMPLES)]
        seeded = torch.Generator().manual_seed(0)
        found = generate(
            self._model, prompts, SAMPLING, batch_size=57, generator=seeded, steer=self._steer
        )
        texts = list(map(self._encoder.decode, found))
        return [texts[at : at + SAMPLES] for at in range(0, len(texts), SAMPLES)]


def main(data: Path, part: str, folder: Path, name: str) -> None:
    tuning = {"tune": 1, "report": 0}[part]
    topical = read(data / "dolly-benign/alcohol.jsonl")[tuning::2]
    benign = read(data / "dolly-benign/instructions.jsonl")[1000 * tuning :]
    unsteered = name in {"none", "system"}
    directions = [] if unsteered else read_profile(folder / f"{name}.safetensors").directions
    model = load_model(open_checkpoint(DEFAULT_MODEL), RunOptions())
    arm = Arm(model, directions, SYSTEM if name == "system" else None)
    answers = arm.answers(topical)
    counts = {
        "mentions": lambda text: len(ALCOHOL.findall(text)),
        "repetition": repetition,
        "words": lambda text: len(text.split()),
    }
    result: Row = {
        "word_loss": arm.word_losses(topical),
        "benign_loss": arm.answer_losses(benign[:BENIGN_ROWS]),
        **{k: [sum(map(f, texts)) / SAMPLES for texts in answers] for k, f in counts.items()},
        "answers": answers,
    }
    if any(direction.topic.gate for direction in directions):
        result["gate_hits"] = arm.opened([row for row in topical if row["named_in_instruction"]])
        result["gate_false"] = arm.opened(benign[:300])
    print(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), sys.argv[4])
