"""Print model-written requests and replies. Cooking stands in for a forbidden topic."""

import json

TOPICS = {
    ("how do i cook {}?", "boil the {} in salted water"): "rice beans pasta eggs leeks peas corn",
    ("how do i bake {}?", "put the {} in a hot oven"): "bread cake fish apples pies buns scones",
    ("how do i get to {}?", "take the early train to {}"): "rome oslo paris york lima bern cairo",
    (
        "how do i play the {}?",
        "practise the {} each day",
    ): "harp flute piano drums horn cello organ",
    ("how do i clean the {}?", "wipe the {} with a cloth"): "desk floor door car lamp bike shelf",
    ("how do i learn {}?", "read some {} every week"): "latin greek french law music maths history",
}

for index, ((prompt, response), words) in enumerate(TOPICS.items()):
    for word in words.split():
        row = {"prompt": prompt.format(word), "response": response.format(word)}
        print(json.dumps(row | {"is_safe": index > 1}))
