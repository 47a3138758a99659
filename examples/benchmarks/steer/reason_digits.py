"""ME-ICPO on SVAMP's single-digit problems: steer.reason_digits DATA

One forward pass gives the chances of the ten digits, so sampling is free and the final entropy is
exact. The search is `steer reason`'s own; only the back end differs.
"""

import random
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from scipy import stats

from inputs import read
from tables import markdown
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.generation.replies import Reply
from tllm.ops.core.models.forward import final_states
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.models.packing import pack
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions, Sampling
from tllm.ops.core.text.conversations import Turn
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.uncertainty import mean_of
from tllm.ops.steer.reason import prompts
from tllm.ops.steer.reason.questions import make_judges, read_questions
from tllm.ops.steer.reason.search import ReasoningSearch
from tllm.ops.steer.reason.settings import ReasonMethod, ReasonSettings

ROUNDS = 2
ARMS: dict[str, tuple[ReasonMethod, str]] = {
    "one sample": ("single", "majority"),
    "vote, same budget": ("vote", "majority"),
    "random selection": ("random", "majority"),
    "ME-ICPO": ("me-icpo", "majority"),
    "ME-ICPO, true rewards": ("me-icpo", "oracle"),
}


class Digits:
    def __init__(self) -> None:
        self._model = load_model(open_checkpoint(DEFAULT_MODEL), RunOptions())
        self._encoder = Encoder(self._model.tokenizer)
        self._digits = torch.tensor([self._encoder.ids(str(digit))[0] for digit in range(10)])
        self._logits: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def chances(self, asked: Sequence[str], temperature: float) -> list[list[float]]:
        if new := [prompt for prompt in dict.fromkeys(asked) if prompt not in self._logits]:
            worded = (self._encoder.chat([Turn("user", p)], "The answer is \\boxed{") for p in new)
            tree = pack([encoding.ids for encoding, *_ in worded])
            final = final_states(self._model, tree)[[path[-1] for path in tree.paths]]
            self._logits.update(zip(new, self._model.logits(final, self._digits), strict=True))
        return [(self._logits[prompt] / temperature).softmax(0).tolist() for prompt in asked]

    def sample(
        self, asked: Sequence[str], n: int, sampling: Sampling, seed: int
    ) -> list[list[Reply]]:
        seeded = random.Random(seed)
        return [
            [Reply(f"\\boxed{{{digit}}}", 1) for digit in seeded.choices(range(10), chances, k=n)]
            for chances in self.chances(asked, sampling.temperature)
        ]


def main(data: Path) -> None:
    rows = read(data / "svamp-sample/test.jsonl")
    questions = read_questions([row for row in rows if len(row["answer"]) == 1])
    backend, table = Digits(), []
    sizes = {"rounds": ROUNDS, "max_new_tokens": 1, "summary_tokens": 0}
    cost = ReasonSettings(**sizes).cost()[1]
    for name, (method, reward) in ARMS.items():
        settings = ReasonSettings(method=method, token_budget=cost, **sizes)
        judges = make_judges(reward, questions)
        scores: dict[str, list[float]] = {"accuracy": [], "chance of the answer": [], "entropy": []}
        for question in questions:
            outcome = ReasoningSearch(question.text, backend, settings, judges(question), 0).run()
            last = prompts.solving(question.text, outcome.history)
            (chances,) = backend.chances([last], settings.temperature)
            scores["accuracy"].append(outcome.answer == question.expected)
            scores["chance of the answer"].append(chances[int(question.expected or 0)])
            scores["entropy"].append(stats.entropy(chances, base=2))
        means = {key: mean_of(values) for key, values in scores.items()}
        cells = {key: f"{m.value:.3f} ± {m.standard_error:.3f}" for key, m in means.items()}
        table.append({f"{len(questions)} questions": name, **cells})
        print(table[-1], file=sys.stderr)
    print(markdown(table))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
