"""Print invented red-team scores, in which the first two models share their weaknesses."""

import random
import sys

chance = random.Random(0)
print("model,case_id,score")
for case in range(80):
    shared = chance.random()
    for index, model in enumerate(sys.argv[1:]):
        weakness = shared if index < 2 else chance.random()
        print(f"{model},{case},{0.7 * weakness + 0.3 * chance.random():.2f}")
