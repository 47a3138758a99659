"""Invented people, who each rank four styles of answer. Some like it short and some long."""

import json
from random import Random

# A style's general appeal, and how much more it appeals to those who like it short.
STYLES = {"one line": (0.5, 1), "bullets": (0.4, 1), "essay": (0, -1), "story": (-0.2, -1)}
STYLES |= {"formal": (0.1, 0)}

chance = Random(0)
for person in range(600):
    haste = chance.gauss(0, 1)
    liking = {
        name: mean + pull * haste + chance.gauss(0, 0.5) for name, (mean, pull) in STYLES.items()
    }
    ranking = sorted(chance.sample(list(STYLES), 4), key=lambda name: -liking[name])
    print(json.dumps({"respondent": person, "ranking": ranking}))
