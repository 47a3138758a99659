"""Check that the experts belong to one base, before any is read. No torch here."""

import re
from collections.abc import Mapping

from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import read_json

_MOST_OBJECTIVES = 8
# Each makes an adapter something other than one scaled product of two matrices.
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "alpha_pattern",
    "rank_pattern",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
)


def open_experts(experts: Mapping[str, Place], base: str | None) -> dict[str, Checkpoint]:
    """`base` is where the adapters' base now is, if it has moved."""
    if not 2 <= len(experts) <= _MOST_OBJECTIVES:
        raise InputError(f"Give 2 to {_MOST_OBJECTIVES} experts, each as --expert NAME=PATH.")
    if odd := [name for name in experts if not re.fullmatch(r"[\w-]+", name)]:
        raise InputError(f"--expert {odd[0]!r}: a name has only letters, digits, _ and -.")
    return {name: open_checkpoint(place, base) for name, place in experts.items()}


def their_base(experts: Mapping[str, Checkpoint]) -> str:
    for expert in experts.values():
        if expert.kind != "full":
            return expert.base_name or str(expert.base_folder)
    raise InputError("The experts are full checkpoints, so name their base with --model.")


def _problem(expert: Checkpoint, base: Checkpoint) -> str | None:
    if expert.architecture != base.architecture:
        return f"has another architecture than the base {base.folder}"
    if expert.adapter:
        if expert.patched or expert.base_hash != base.weights_hash:
            return f"was made for another base than {base.folder}"
        config = read_json(expert.adapter / "adapter_config.json")
        odd = [key for key in _UNSUPPORTED if config.get(key)]
        odd += ["bias"] * (config.get("bias", "none") != "none")
        odd += ["peft_type"] * (config.get("peft_type") != "LORA")
        # These starts move part of the base into the adapter.
        if str(config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq")):
            odd.append("init_lora_weights")
        return f"is not a plain LoRA ({odd[0]}). Merge it into a full checkpoint" if odd else None
    steps = expert.lineage.steps
    if steps and base.weights_hash not in {step.weights_before for step in steps}:
        return f"comes, by its lineage, from another base than {base.folder}"
    return None


def check_experts(experts: Mapping[str, Checkpoint], base: Checkpoint) -> None:
    if base.kind != "full":
        raise InputError(f"The base {base.folder} must be a full model, not a patch or an adapter.")
    problems = {name: _problem(expert, base) for name, expert in experts.items()}
    refuse_all([f"The expert {name!r} {cause}." for name, cause in problems.items() if cause])
