"""What each objective is scored by, read and checked without torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tllm.ops.core.checkpoints.files import find_model
from tllm.ops.core.data.user_code import call_for_number, load_callable, names_code
from tllm.ops.core.errors import InputError, check_choice, suggestion
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import read_json
from tllm.ops.core.text.prompts import Prompt, read_prompts
from tllm.ops.core.text.samples import Sample, read_samples

Judge = Callable[[str, str], float]  # a prompt and its response


@dataclass(frozen=True)
class RewardModel:
    name: str
    folder: Path
    label: int | None  # the class whose log-odds are the reward; None for a single output


Reward = list[Sample] | Judge | RewardModel


@dataclass(frozen=True)
class Objectives:
    rewards: list[Reward]
    prompts: list[Prompt]


def _reward_model(source: str) -> RewardModel:
    name, _, label = source.partition("#")
    folder = find_model(name)
    config = read_json(folder / "config.json")
    if not any("SequenceClassification" in kind for kind in config.get("architectures") or []):
        raise InputError(f"--reward {source}: that model is not a reward model or a classifier.")
    labels = {
        str(v): int(k) for k, v in config.get("id2label", {0: "LABEL_0", 1: "LABEL_1"}).items()
    }
    if len(labels) == 1:
        return RewardModel(name, folder, None)
    if label not in labels:
        raise InputError(f"--reward {name}#LABEL needs the class. {suggestion(label, labels)}")
    return RewardModel(name, folder, labels[label])


def _reward(name: str, source: str | Judge) -> Reward:
    if isinstance(source, str) and names_code(source):
        source = load_callable(source, "reward", "prompt, response")
    if not isinstance(source, str):
        return partial(call_for_number, f"The reward for {name!r}", source)
    path = Path(source.partition("#")[0]).expanduser()
    data = path.exists() or path.suffix in {".jsonl", ".json", ".csv", ".txt", ".parquet"}
    if source.startswith("hf://") or (data and not (path / "config.json").exists()):
        return list(read_samples(source))
    return _reward_model(source)


def read_objectives(
    rewards: Mapping[str, str | Judge], prompts: Place | None, names: Sequence[str]
) -> Objectives:
    for name in rewards:
        check_choice("reward", name, names)
    if missing := [name for name in names if name not in rewards]:
        raise InputError(f"The objective {missing[0]!r} needs a --reward {missing[0]}=SOURCE too.")
    found = [_reward(name, rewards[name]) for name in names]
    if prompts is None and not all(isinstance(reward, list) for reward in found):
        raise InputError("A reward model or function scores answers, so give --prompts to answer.")
    return Objectives(found, [] if prompts is None else read_prompts(prompts))
