"""What the processes say to each other, apart from words. None of it depends on the prompt's text.

client → server   Hello               server → client   Offer
client → server   Choice              server → client   the masked weights and tables, if asked
client → server   Ready               server → dealer   Join, with an Order
dealer → server   Ready               server → client   Ready
client → dealer   Join                dealer → both     a stream's key
client → server → dealer   a Step, and its gates, until one has no tokens
dealer → client   Bill
"""

from typing import Annotated, Literal

from pydantic import Field

from tllm.ops.mpc_infer.program.plan import MOST_TOKENS, Plan, Public
from tllm.ops.mpc_infer.protocol.meter import Costs

Name = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
SpecialToken = Literal["bos_token", "eos_token", "unk_token", "pad_token"]
Tokens = Annotated[int, Field(ge=0, le=MOST_TOKENS)]


class Hello(Public):
    version: Literal[1]


class Offer(Public):
    session: Name
    setup: Name  # changes with the masked weights
    plan: Plan
    end_tokens: list[int]
    tokenizer_words: Annotated[int, Field(ge=1, le=2**24)]
    releases_logits: bool


class ChoiceMessage(Public):
    needs_setup: bool


class Ready(Public):
    pass


class Order(Public):
    plan: Plan
    mask_key: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Join(Hello):
    session: Name
    order: Order | None = None  # from the server


class StepMessage(Public):
    tokens: Tokens
    answers: Tokens = 0  # for this many of the last tokens
    logits: bool = False


class Bill(Public):
    costs: Costs


class Vocabulary(Public):
    """A tokenizer as data. It travels among the tables."""

    tokenizer: str
    chat_template: str | None
    special_tokens: dict[SpecialToken, str]
