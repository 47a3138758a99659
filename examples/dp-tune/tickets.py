"""Print invented support tickets: tickets.py COUNT private|public

The two kinds are worded differently, so a score on the public ones is a fair test.
"""

import json
import random
import sys

THINGS = ("kettle", "lamp", "bicycle", "radio", "tent", "printer", "chair", "camera")
WORDINGS = {
    "billing": (
        "I was charged twice for the {}.",
        "The invoice for my {} shows the wrong price.",
        "Please refund the extra fee on the {}.",
        "Why did my card pay more for the {} than you quoted?",
    ),
    "delivery": (
        "My {} has still not arrived.",
        "The courier took the {} to the wrong street.",
        "Can you track the parcel with my {}?",
        "When will the {} be shipped to me?",
    ),
    "repair": (
        "The {} stopped working after a week.",
        "A part of my {} has snapped off.",
        "Can someone fix the fault in this {}?",
        "My {} is broken and needs mending.",
    ),
}


def main(count: int, kind: str) -> None:
    seeded = random.Random(kind)
    for _ in range(count):
        label, wordings = seeded.choice(list(WORDINGS.items()))
        wording = wordings[-1] if kind == "public" else seeded.choice(wordings[:-1])
        text = f"Order {seeded.randrange(1000, 9999)}: {wording.format(seeded.choice(THINGS))}"
        print(json.dumps({"text": text, "label": label}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
