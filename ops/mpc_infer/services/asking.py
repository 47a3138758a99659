"""What a client does with a session: complete a prompt, or score a text."""

from contextlib import suppress
from typing import Any

import torch

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import progress, warn
from tllm.ops.core.results import Result
from tllm.ops.core.text.prompts import Prompt, encode_prompt
from tllm.ops.mpc_infer.network.connections import Address, Connector, PeerError
from tllm.ops.mpc_infer.program.plan import without_prefix
from tllm.ops.mpc_infer.protocol.kernels import Kernels
from tllm.ops.mpc_infer.services.client import Session, Withheld
from tllm.ops.mpc_infer.services.report import summarise
from tllm.ops.mpc_infer.settings import QuerySettings


def _encode(session: Session, prompt: str, settings: QuerySettings) -> list[int]:
    plan, chat = session.offer.plan, settings.chat
    if settings.score and not session.offer.releases_logits:
        raise InputError("--score needs a server that runs with --release-logits.")
    chat = False if settings.score and chat is None else chat
    tokens = encode_prompt(session.encoder, Prompt(prompt, "--prompt"), chat, settings.system)
    tokens = without_prefix(tokens, plan.prefix)
    if not (least := 1 + settings.score) <= len(tokens) < plan.room:
        raise InputError(
            f"The prompt has {len(tokens)} tokens; this server takes {least} to {plan.room - 1}."
        )
    if max(tokens) >= plan.layout.vocabulary:
        raise InputError("The tokenizer gives a token that the model has no embedding for.")
    return tokens


def _complete(session: Session, prompt: list[int], settings: QuerySettings) -> dict[str, Any]:
    most = min(settings.max_new_tokens, session.offer.plan.room - len(prompt))
    ends, answer, steps = set(session.offer.end_tokens), list[int](), 0
    withheld: Withheld | None = None

    def step(tokens: list[int]) -> None:
        nonlocal steps, withheld
        steps += 1
        try:
            found = session.next_tokens(tokens)
        except Withheld as error:
            withheld = withheld or error
        else:
            answer.extend(found if withheld is None else [])

    step(prompt)
    with progress("Generating", most - 1) as advance:
        # Padding goes on after a failure too, or the server would learn of it from the length.
        while steps < most and (settings.pad_answer or not (withheld or answer[-1] in ends)):
            step((prompt + answer)[-1:])
            advance(1)
    if withheld and ends.isdisjoint(answer):  # or else only padding was lost
        said = answer and session.encoder.continuation(prompt, answer)
        raise Withheld(f"{withheld} Up to there it was: {said!r}") if said else withheld
    kept = next((answer[:at] for at, token in enumerate(answer) if token in ends), answer)
    if len(kept) == most < settings.max_new_tokens:
        warn("The answer filled the context, and was cut off.")
    text = session.encoder.continuation(prompt, kept)
    return {"text": text, "tokens": len(kept), "steps": steps - 1}


def _score(session: Session, tokens: list[int]) -> dict[str, Any]:
    loss = torch.nn.functional.cross_entropy(session.logits(tokens[:-1]), torch.tensor(tokens[1:]))
    return {"perplexity": float(loss.exp()), "steps": 0}


def ask(
    prompt: str,
    settings: QuerySettings,
    endpoint: Connector,
    kernels: Kernels,
    *,
    server: Address,
    dealer: Address,
) -> Result:
    with Session(endpoint, kernels) as session:
        session.meet_server(server)
        tokens = _encode(session, prompt, settings)
        session.meet_dealer(dealer)
        try:
            found = (
                _score(session, tokens) if settings.score else _complete(session, tokens, settings)
            )
        except Withheld:
            with suppress(PeerError):
                session.finish()  # to the server, it looks like any other end
            raise
        metrics, details = summarise(session.meter.costs, session.finish(), found.pop("steps"))
    plan = session.offer.plan
    narrow = {name: f"{sum(chosen)} of {len(chosen)}" for name, chosen in plan.narrow().items()}
    about = {"prompt_tokens": len(tokens), "narrow": narrow, "kernels": kernels.name}
    return Result(metrics=found | metrics, details=about | {"exact": plan.exact} | details)
