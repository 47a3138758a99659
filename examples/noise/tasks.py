"""Print model-written rows of two small tasks."""

import json

THINGS = {
    ("animal", "small"): ["an ant", "a mouse", "a bee", "a snail", "a sparrow", "a frog"],
    ("animal", "big"): ["a whale", "an elephant", "a giraffe", "a bear", "a horse", "a camel"],
    ("tool", "small"): ["a needle", "a pencil", "a spoon", "a key", "a screw", "a thimble"],
    ("tool", "big"): ["a crane", "a plough", "a ladder", "a bulldozer", "a loom", "a forklift"],
}
INSTRUCTIONS = {
    "kind": "Say whether the following thing is an animal or a tool.",
    "size": "Decide if the thing below is big or small.",
}

for targets, things in THINGS.items():
    for thing in things:
        for (task, instruction), target in zip(INSTRUCTIONS.items(), targets, strict=True):
            print(
                json.dumps(
                    {"task": task, "instruction": instruction, "input": thing, "target": target}
                )
            )
