"""A tiny environment: pick a thing up, then put it where it belongs."""

from random import Random

PLACES = {
    "wardrobe": ["coat", "scarf", "shirt", "hat"],
    "fridge": ["milk", "butter", "cheese", "cream"],
    "bookcase": ["novel", "atlas", "diary", "dictionary"],
}


class Environment:
    def reset(self, seed: int) -> dict:
        chance = Random(seed)
        self._place = chance.choice(list(PLACES))
        self._thing = chance.choice(PLACES[self._place])
        return {
            "instruction": "Tidy up.",
            "observation": f"The {self._thing} is on the floor.",
            "actions": [f"take {self._thing}", "leave"],
        }

    def step(self, action: str) -> dict:
        if action.startswith("take"):
            return {
                "observation": f"You hold the {self._thing}.",
                "actions": [f"put it in the {place}" for place in PLACES],
                "reward": 0.25,
            }
        reward = 0 if action == "leave" else 1 if action.endswith(self._place) else 0.25
        return {"observation": "You are done.", "reward": reward, "done": True}

    def solution(self) -> list[str]:
        return [f"take {self._thing}", f"put it in the {self._place}"]
