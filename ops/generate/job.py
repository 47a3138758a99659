"""The `generate` and `chat` operations. Each checks its input before it imports torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from tllm.ops.align.experts.bundle import Bundle, is_bundle, open_bundle
from tllm.ops.align.experts.settings import Mixture, Preference
from tllm.ops.align.masked.completing import fill_masks, taught_length
from tllm.ops.align.masked.layout import fills_masks
from tllm.ops.align.masked.settings import Decoding
from tllm.ops.core.checkpoints.gguf_files import open_to_read
from tllm.ops.core.data.mixture_weights import parse_weights
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.completion import Steerer, complete
from tllm.ops.core.lifecycle.memory import Footprint, estimate
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions, Sampling, unnamed_model
from tllm.ops.core.results import Result
from tllm.ops.core.settings import DataFile, Emit, Flag, MainModel, ModelName
from tllm.ops.core.text.prompts import Prompt, read_prompts
from tllm.ops.steer.profiles import Profile, read_profiles
from tllm.ops.steer.settings import Profiles, Strengths, Topics

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

_TopP = Annotated[float, Field(ge=1e-6, le=1)]
Show = Callable[[str, Iterator[list[str]]], None]


@operation("generate", ("prompts", "tokens", "passes", "refused"))
def generate(
    emit: Emit,
    prompt: Annotated[str | None, Flag(positional="also")] = None,
    *,
    prompts: DataFile | None = None,
    model: MainModel | None = None,
    chat: bool | None = None,
    system: str | None = None,
    max_new_tokens: PositiveInt | None = None,
    temperature: NonNegativeFloat = 0.0,
    top_p: _TopP = 1.0,
    batch_size: PositiveInt = 16,
    profiles: Profiles = (),
    strengths: Strengths = (),
    topics: Topics = (),
    gate: bool = True,
    preference: Preference = None,
    mixture: Mixture = "hoe",
    decoding: Decoding = Decoding(),
    options: RunOptions = RunOptions(),
) -> Result:
    """Complete one prompt or many, with a causal model, a masked one or a bundle of experts.

    Args:
        prompt: One prompt.
        prompts: Records with `prompt` or `messages`: a file, - or hf://name.
        model: A hub name, a GGUF file, or a model, adapter, patch or bundle folder. Default: the
            profile's, or else $TLLM_MODEL, then a small chat model.
        system: A system message.
        max_new_tokens: The longest answer. Default: 64.
        temperature: 0 is greedy decoding.
        top_p: Nucleus sampling.
        batch_size: Prompts run together.
        profiles: A profile: a file of steering vectors from `steer fit`.
        strengths: A factor on the fitted strength, for all profiles or for each. Default: 1.
        topics: Use only this topic.
        gate: Obey a profile's gate, or steer every prompt.
        preference: For a bundle: the objectives' weights. Default: equal.
        mixture: For a bundle: HoE, its experts alone, or a baseline.
        decoding: How a masked model fills its masks.
    """
    if (prompt is None) == (prompts is None):
        raise InputError(
            "Give either one prompt (--prompt TEXT) or a file of them (--prompts FILE)."
        )
    if prompt is not None and not prompt.strip():
        raise InputError("--prompt is empty. Give the model something to continue.")
    asked = [Prompt(str(prompt), "--prompt")] if prompts is None else read_prompts(prompts)
    chosen = read_profiles(profiles, strengths, topics, gate=gate)
    name = model or (chosen[0].model_reference if chosen else unnamed_model())
    bundled = preference is not None or mixture != "hoe" or is_bundle(name)
    bundle = open_bundle(name, options.base) if bundled else None
    checkpoint = bundle.base if bundle else open_to_read(name, options.base, encoders=True)
    if not bundle and (decoding.mask_token is not None or fills_masks(checkpoint)):
        if chosen:
            raise InputError("--profile steers causal models, and this one fills masks.")
        answer = partial(fill_masks, decoding=decoding)
        max_new_tokens = max_new_tokens or taught_length(checkpoint)
    elif decoding != Decoding():
        raise InputError(
            f"{name} is a causal model, and flags such as --order and --template are for masked "
            "ones. If it is masked, name its --mask-token."
        )
    else:
        if chosen and checkpoint.kind == "gguf":
            raise InputError("--profile does not steer a GGUF file. Give the model's folder.")
        for profile in chosen:
            profile.check_model(checkpoint)
        steering = partial(_steering, chosen) if chosen else None
        adapt = _mixing(bundle, preference, mixture) if bundle else None
        answer = partial(complete, steering=steering, adapt=adapt)
    return answer(
        checkpoint,
        asked,
        emit,
        sampling=Sampling(max_new_tokens or 64, temperature, top_p),
        options=options,
        chat=chat,
        system=system,
        batch_size=batch_size,
    )


def _steering(profiles: Sequence[Profile], model: "Model") -> Steerer:
    from tllm.ops.steer.steering import Steering

    return Steering(model, [vector for profile in profiles for vector in profile.directions])


def _mixing(bundle: Bundle, preference: Preference, mixture: Mixture) -> Callable[["Model"], Any]:
    described = bundle.description
    point = parse_weights("preference", preference, described.objectives)
    blends = described.blends(point, mixture)

    def adapt(model: "Model") -> Any:
        from tllm.ops.align.experts.mixing import load_mixer

        return load_mixer(bundle, model).ensemble(blends)

    return adapt


@operation("chat", ("turns", "tokens"))
def chat(
    messages: Annotated[Iterable[str], Flag(name="prompt")],
    show: Annotated[Show, Flag(hidden=True)],
    *,
    model: MainModel = DEFAULT_MODEL,
    against: ModelName | None = None,
    system: str | None = None,
    max_new_tokens: PositiveInt = 256,
    temperature: NonNegativeFloat = 0.0,
    top_p: _TopP = 1.0,
    options: RunOptions = RunOptions(),
) -> Result:
    """Hold one conversation with a model, or with two. /reset starts afresh, and /exit ends.

    Args:
        messages: Say this, and do not read stdin. In Python, the user's turns.
        show: Called with each message, and an iterator over every model's reply so far.
        model: A hub name, a GGUF file, or a model, adapter or patch folder.
        against: A second model, which replies beside the first.
        system: A system message.
        max_new_tokens: The longest reply.
        temperature: 0 is greedy decoding.
        top_p: Nucleus sampling.
    """
    checkpoints = [open_to_read(model, options.base)]
    checkpoints += [open_to_read(against)] if against else []
    from tllm.ops.generate.sessions import ChatSession, check_chat, say_to_all

    for checkpoint in checkpoints:
        check_chat(checkpoint, system, options)
    if options.dry_run:
        peak = sum(Footprint(c, options).generating(1, max_new_tokens) for c in checkpoints)
        return planned(models=[str(found.folder) for found in checkpoints], estimate=estimate(peak))
    sampling = Sampling(max_new_tokens, temperature, top_p)
    sessions = [ChatSession(found, system, sampling, options) for found in checkpoints]
    for text in filter(None, map(str.strip, messages)):
        if text == "/exit":
            break
        if text == "/reset":
            for session in sessions:
                session.turns.clear()
        else:
            show(text, say_to_all(sessions, text))
    tokens = sum(session.tokens for session in sessions)
    return Result(metrics={"turns": min(s.replies for s in sessions), "tokens": tokens})
