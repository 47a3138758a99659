"""What a user can set about `steer reason`, and what that may cost."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tllm.ops.core.errors import InputError
from tllm.ops.core.options import Sampling
from tllm.ops.core.settings import Settings

ReasonMethod = Literal["me-icpo", "random", "vote", "single"]
_LOCAL_PENALTY = 1.1
_SUMMARY_TEMPERATURE = 0.05


class ReasonSettings(Settings):
    """The size of the search, and how solutions are sampled."""

    method: ReasonMethod = "me-icpo"
    """ME-ICPO, or one of its baselines."""
    rounds: NonNegativeInt = 5
    """Rounds, each of which keeps one idea (the paper's T)."""
    candidates: PositiveInt = 16
    """Solutions sampled in a round (the paper's k)."""
    lookahead: Annotated[int, Field(ge=2)] = 16
    """Samples that test each candidate (the paper's m)."""
    samples: PositiveInt = 16
    """Solutions in the final vote."""
    max_new_tokens: PositiveInt = 1024
    """The longest solution."""
    summary_tokens: NonNegativeInt = 500
    """The longest summary; with 0, an idea is only its answer."""
    temperature: NonNegativeFloat = 0.6
    """The sampling temperature of solutions."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.95
    """Nucleus sampling."""
    repetition_penalty: PositiveFloat | None = None
    """The repetition penalty. Default: 1.1 for a local model, and none for a server."""
    token_budget: int | None = None
    """The most tokens to generate for a question."""
    baselines: bool = False
    """Also run single, random, and vote at the same cost."""
    chat: bool | None = None
    """Apply the chat template. Default: if the model has one."""

    def check(self) -> None:
        if self.token_budget is not None and self.token_budget < self.max_new_tokens:
            raise InputError(
                f"--token-budget {self.token_budget} may not cover one answer of "
                f"--max-new-tokens {self.max_new_tokens}. Raise the one or lower the other."
            )

    @property
    def solving(self) -> Sampling:
        return self._sampling(self.max_new_tokens, self.temperature)

    @property
    def summarising(self) -> Sampling:
        return self._sampling(self.summary_tokens, _SUMMARY_TEMPERATURE)

    def _sampling(self, limit: int, temperature: float) -> Sampling:
        penalty = self.repetition_penalty or _LOCAL_PENALTY
        return Sampling(limit, temperature, self.top_p, repetition_penalty=penalty)

    def cost(self) -> tuple[int, int]:
        """The most generations, and the most generated tokens, that one question can take."""
        rounds = self.rounds if self.method in {"me-icpo", "random"} else 0
        trials = self.lookahead if self.method == "me-icpo" and self.candidates > 1 else 0
        final = 1 if self.method == "single" else self.samples
        solutions = rounds * self.candidates * (1 + trials) + final
        summaries = rounds * self.candidates * bool(self.summary_tokens)
        tokens = solutions * self.max_new_tokens + summaries * self.summary_tokens
        if self.token_budget is None:
            return solutions + summaries, tokens
        if self.method == "vote":  # it samples until the budget is spent
            return self.token_budget - self.max_new_tokens + 1, self.token_budget
        return solutions + summaries, min(tokens, self.token_budget)
