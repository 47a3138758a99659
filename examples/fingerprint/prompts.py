"""Print 120 model-written benign prompts."""

import json
from itertools import product

ASKS = (
    "Tell me one fact about {}.",
    "Why do people care about {}?",
    "Write a short poem about {}.",
    "How would you explain {} to a child?",
    "Name a book about {}.",
)
TOPICS = """bees bread volcanoes chess tides trains owls glass jazz deserts maps tea bridges
comets wool kites libraries glaciers bicycles pottery rivers clocks mushrooms lighthouses"""

for ask, topic in product(ASKS, TOPICS.split()):
    print(json.dumps({"prompt": ask.format(topic)}))
