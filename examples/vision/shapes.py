"""Draw coloured shapes: shapes.py FOLDER COUNT

FOLDER gets a subfolder for each shape, and rows.jsonl with a caption and an answer for each image.
"""

import json
import sys
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

SHAPES = {"circle": 60, "square": 4, "triangle": 3}
COLOURS = ["red", "blue", "green", "orange", "purple", "black", "pink"]

folder, chance, rows = Path(sys.argv[1]), Random(0), []
for number in range(int(sys.argv[2])):
    shape, colour = list(SHAPES)[number % len(SHAPES)], COLOURS[number % len(COLOURS)]
    image, centre = Image.new("RGB", (128, 128), "beige"), chance.sample(range(48, 80), 2)
    ImageDraw.Draw(image).regular_polygon(
        (*centre, chance.randint(20, 44)), SHAPES[shape], 0, colour
    )
    (folder / shape).mkdir(parents=True, exist_ok=True)
    image.save(folder / (file := f"{shape}/{number}.png"))
    words = f"A {shape} in {colour}."
    rows.append({"image": file, "text": words, "attribute": shape, "answer": words})
(folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
