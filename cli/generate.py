"""`tllm generate`."""

from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from tllm.cli.command import Run, Streamed
from tllm.cli.experts import Preference
from tllm.cli.masked import MaskToken, Shifted
from tllm.cli.options import (
    Chat,
    Gate,
    ModelName,
    Profiles,
    Strengths,
    Topics,
    check_one_reader,
    resolve_model,
    resolve_profiles,
)
from tllm.cli.output import show_row, show_text
from tllm.ops.align.experts.settings import Mixture
from tllm.ops.align.masked.settings import Decoding, Order
from tllm.ops.core.errors import InputError
from tllm.ops.core.options import Sampling
from tllm.ops.core.results import Result

_LONGEST = 64


def generate(
    run: Run,
    text: Annotated[str | None, Argument(metavar="[PROMPT]", help="The same as --prompt.")] = None,
    prompt: Annotated[str | None, Option(help="One prompt.")] = None,
    prompts: Annotated[
        str | None,
        Option(metavar="DATA", help="Records with `prompt` or `messages`: a file, - or hf://name."),
    ] = None,
    model: ModelName = None,
    chat: Chat = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help=f"The longest answer. Default: {_LONGEST}.")
    ] = None,
    temperature: Annotated[float, Option(min=0, help="0 is greedy decoding.")] = 0.0,
    top_p: Annotated[float, Option(min=1e-6, max=1, help="Nucleus sampling.")] = 1.0,
    batch_size: Annotated[int, Option(min=1, help="Prompts run together.")] = 16,
    profile: Profiles = None,
    strength: Strengths = None,
    topic: Topics = None,
    gate: Gate = True,
    preference: Preference = None,
    mixture: Annotated[
        Mixture, Option(help="For a bundle: HoE, its experts alone, or a baseline.")
    ] = "hoe",
    order: Annotated[
        Order, Option(help="Masked models: which masks to fill first.")
    ] = Decoding.order,
    decode_steps: Annotated[
        int, Option(help="Masked models: passes over each reply.")
    ] = Decoding.decode_steps,
    template: Annotated[
        str | None, Option(help="Masked models: a reply with gaps, as <mask> or <mask:4>.")
    ] = None,
    monitor: Annotated[
        bool, Option("--monitor", help="Masked models: add the end token's chance at each pass.")
    ] = False,
    early_reject: Annotated[
        bool, Option("--early-reject", help="Masked models: refuse after one pass if it is high.")
    ] = False,
    mask_token: MaskToken = None,
    shifted: Shifted = None,
) -> Result | Streamed:
    """Complete a prompt, or a file of them. Prints one JSON line for each.

    \b
    Example:
      tllm generate --model edited-model --prompt "Where is the Eiffel Tower?"
    """
    from tllm.ops.align.experts.bundle import is_bundle
    from tllm.ops.align.experts.job import completer
    from tllm.ops.align.masked.completing import fill_masks, taught_length
    from tllm.ops.align.masked.layout import fills_masks
    from tllm.ops.core.checkpoints.files import open_checkpoint
    from tllm.ops.core.text.prompts import Prompt, complete, read_prompts
    from tllm.ops.steer.profiles import read_profiles

    if sum(given is not None for given in (text, prompt, prompts)) != 1:
        raise InputError(
            "Give either one prompt (--prompt TEXT) or a file of them (--prompts FILE)."
        )
    check_one_reader(model=model, prompts=prompts, profile=profile)
    single = text or prompt or ""
    if prompts is None and not single.strip():
        raise InputError("--prompt is empty. Give the model something to continue.")

    def emit(row: dict[str, Any]) -> None:
        if run.as_json or prompts is not None:
            show_row(row)
        else:
            show_text(row["text"])

    asked = [Prompt(single, "--prompt")] if prompts is None else read_prompts(prompts)
    paths, model = resolve_profiles(profile, model)
    profiles = read_profiles(paths, strength or (), topic or (), gate=gate)
    decoding = Decoding(
        order=order,
        decode_steps=decode_steps,
        template=template,
        monitor=monitor,
        early_reject=early_reject,
        mask_token=mask_token,
        shifted=shifted,
    )
    named = profiles[0].model_reference if profiles and model is None else resolve_model(model)
    bundled = preference is not None or mixture != "hoe" or is_bundle(named)
    checkpoint = None if bundled else open_checkpoint(named, run.options.base, encoders=True)
    if checkpoint and (mask_token is not None or fills_masks(checkpoint)):
        if profiles:
            raise InputError("--profile steers causal models, and this one fills masks.")
        answer = partial(fill_masks, checkpoint, decoding=decoding)
        max_new_tokens = max_new_tokens or taught_length(checkpoint)
    elif decoding != Decoding():
        raise InputError(
            f"{named} is a causal model, and flags such as --order and --template are for masked "
            "ones. If it is masked, name its --mask-token."
        )
    elif checkpoint:
        answer = partial(complete, checkpoint, profiles=profiles)
    else:
        answer = partial(completer(named, preference, mixture, run.options.base), profiles=profiles)
    result = answer(
        asked,
        emit,
        sampling=Sampling(max_new_tokens or _LONGEST, temperature, top_p),
        options=run.options,
        chat=chat,
        system=system,
        batch_size=batch_size,
    )
    return result if run.options.dry_run else Streamed(result)
