"""TextWorldExpress's games (Jansen and Côté, 2023) as an environment."""

import re
import shutil
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from tllm.ops.core.errors import InputError, check_choice, first_line, import_extra

PREFIX = "textworld:"
# Wording that is most of a room's description and tells the agent nothing.
_SCENERY = re.compile(
    r"In (?:one|another) part of the room you see |There is also |You also see "
    r"|, that has nothing on it|(?<= )that is (?=closed|open)"
)


class TextWorld:
    """`textworld:GAME?fold=train&NAME=NUMBER`, where the names are the game's own parameters."""

    def __init__(self, source: str) -> None:
        game, _, query = source.removeprefix(PREFIX).partition("?")
        settings = dict(parse_qsl(query.replace(",", "&"), keep_blank_values=True))
        self._fold = settings.pop("fold", "train")
        check_choice("env fold", self._fold, ("train", "dev", "test"))
        library = import_extra("textworld_express", "textworld")
        if shutil.which("java") is None:
            raise InputError("textworld-express needs Java, and no `java` is on the PATH.")
        self._game = library.TextWorldExpressEnv(envStepLimit=10**9)  # --max-steps is the limit
        try:
            check_choice("env", game, self._game.getGameNames())
            self._game.load(game, ",".join(f"{name}={value}" for name, value in settings.items()))
        except Exception as error:
            self.close()
            raise InputError(f"{source}: {first_line(error)}") from error

    def reset(self, seed: int) -> dict[str, Any]:
        self._seed = seed
        _, facts = self._game.reset(seed=seed, gameFold=self._fold)
        return _state(facts) | {"instruction": facts["taskDescription"]}

    def step(self, action: str) -> dict[str, Any]:
        return _state(self._game.step(action)[3])

    def solution(self) -> list[str]:
        self._game.reset(seed=self._seed, gameFold=self._fold, generateGoldPath=True)
        actions: list[str] = self._game.getGoldActionSequence()
        return actions[actions[:1] == ["look around"] :]  # the first observation is that look

    def close(self) -> None:
        with suppress(OSError):  # Java may have gone already
            self._game.close()
        self._game.close = lambda: None  # its __del__ would write to the closed pipe


def _state(facts: dict[str, Any]) -> dict[str, Any]:
    return {
        "observation": _SCENERY.sub("", facts["observation"]),
        "actions": facts["validActions"],
        "reward": min(max(facts["score"], 0), 1),
        "done": facts["done"],
    }
