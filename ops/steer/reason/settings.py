"""What a user can set about `steer reason`, and what that may cost."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import InputError, check_choice, check_range
from tllm.ops.core.options import Sampling

ReasonMethod = Literal["me-icpo", "random", "vote", "single"]
_LOCAL_PENALTY = 1.1
_SUMMARY_TEMPERATURE = 0.05


@dataclass(frozen=True, kw_only=True)
class ReasonSettings:
    """Each field is the flag of the same name."""

    method: ReasonMethod = "me-icpo"
    rounds: int = 5  # T
    candidates: int = 16  # k
    lookahead: int = 16  # m
    samples: int = 16
    max_new_tokens: int = 1024
    summary_tokens: int = 500
    temperature: float = 0.6
    top_p: float = 0.95
    repetition_penalty: float | None = None
    token_budget: int | None = None
    baselines: bool = False
    chat: bool | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(ReasonMethod))
        check_range(self, "rounds", "summary_tokens", "temperature", least=0)
        check_range(self, "candidates", "samples", "max_new_tokens", "repetition_penalty", above=0)
        check_range(self, "lookahead", least=2)
        check_range(self, "top_p", above=0, most=1)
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
