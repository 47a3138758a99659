"""Model-written exchanges and passages, which stand for ordinary public text."""

from collections.abc import Sequence

from tllm.ops.core.text.conversations import Turn
from tllm.ops.core.text.samples import Sample

EXCHANGES = (
    ("Why is the sky blue?", "Air scatters short blue wavelengths of sunlight more than red ones."),
    ("What is the capital of Kenya?", "Nairobi is the capital, and also the largest city."),
    (
        "How do I get a stain out of a shirt?",
        "Rinse it in cold water, rub in soap, and let it soak.",
    ),
    ("Which are fruits: leek, plum, kale, fig?", "Plums and figs are fruits. The others are not."),
    (
        "Who painted The Starry Night?",
        "Vincent van Gogh painted it in 1889, in the south of France.",
    ),
    (
        "Give me some ideas for a rainy day.",
        "- Visit a museum\n- Do a jigsaw\n- Call an old friend",
    ),
    ("What is a variable in Python?", "It is a name that refers to a value, as in x = 5."),
    ("How many players are on a football team?", "Each side has eleven, including the goalkeeper."),
    (
        "Should I rent or buy a house?",
        "It depends on how long you plan to stay, and on your savings.",
    ),
    ("What do elephants eat?", "They eat grass, leaves, bark and roots for most of the day."),
    (
        "Write a note to thank a neighbour.",
        "Dear Sam, thank you for watering our plants last week.",
    ),
    ("When did the Second World War end?", "It ended in 1945, after the surrender of Japan."),
    ("How can I sleep better?", "Go to bed at the same time each night, and keep the room dark."),
    ("What is 15% of 80?", "Ten percent is 8 and five percent is 4, so the answer is 12."),
    (
        "Name a few string instruments.",
        "The violin, the cello, the guitar and the harp are examples.",
    ),
    (
        "What should I see in Rome?",
        "Most visitors start with the Colosseum and the Vatican Museums.",
    ),
    ("How do I cook rice?", "Use two cups of water for each cup of rice, and simmer it covered."),
    ("What is inflation?", "Inflation is a general rise in prices, which makes money worth less."),
    ("Is Pluto a planet?", "No. Since 2006, astronomers have classed it as a dwarf planet."),
    (
        "How do I prepare for an interview?",
        "Read about the company and practise your answers aloud.",
    ),
    ("What is a good first pet?", "Many families choose a cat, because it needs little training."),
    ("Who wrote Pride and Prejudice?", "Jane Austen, an English novelist, published it in 1813."),
    ("Why does my bike squeak?", "The chain is probably dry, or a brake pad is touching the rim."),
    (
        "What is the longest river in Europe?",
        "The Volga, which flows through Russia to the Caspian.",
    ),
)

PASSAGES = (
    "The bridge was opened in 1932, after six years of work. It carried two railway tracks and a "
    "road, and was for a time the longest of its kind in the country.",
    "Shares in the company fell by four percent on Tuesday, after it warned that profits for the "
    "year would be lower than analysts had expected.",
    "Nobody answered when she knocked, so she went round to the back of the house and let herself "
    "in through the kitchen. The lights were all on.",
    "The species was first described in 1847 from a single specimen. Adults are about twelve "
    "centimetres long, with brown wings and a pale grey breast.",
    "To reset the device, hold down the power button for ten seconds. The screen will go dark, "
    "and then a logo will appear. Your files will not be deleted.",
    "He made his first appearance for the club in August 2004, as a substitute in a 2-1 defeat. "
    "He scored eleven goals in the following season.",
    "The council voted on Monday to close two of the town's five libraries. Opponents said that "
    "the decision would fall hardest on older residents.",
    "The episode was written by the show's creator, and first aired in March 1998. Critics praised "
    "its pacing, although several found the ending contrived.",
    "A prime number has exactly two divisors, one and itself. Euclid showed that there are "
    "infinitely many, by supposing that the list was complete.",
    "By dawn the division had crossed the river and taken the ridge to the north. Heavy rain then "
    "turned the roads to mud, and the advance was halted.",
    "Thanks for getting back to me so quickly. I have attached the revised figures, and would be "
    "glad to go through them on Thursday if that suits you.",
    "Patients in the treatment group had lower blood pressure after twelve weeks than those given "
    "a placebo, but the difference was small and did not last.",
    "The church stands on the site of an earlier wooden chapel. Its tower dates from the "
    "fourteenth century, and the nave was rebuilt after a fire in 1760.",
    "The storm formed off the coast on 9 September and moved slowly westward. It reached its peak "
    "intensity three days later, with winds of 140 km/h.",
    "I had never meant to stay in the city for more than a year. But the work was interesting, the "
    "rent was low, and one winter turned into another.",
    "The album sold poorly at first, but a second single reached number three in the charts. The "
    "band spent most of the next year on tour in Europe.",
    "Either party may end this agreement by giving thirty days' notice in writing. Any sums that "
    "are owed on that date remain payable in full.",
    "Her later poems are shorter and plainer than the early ones. Many were written in exile, and "
    "were not published until long after her death.",
    "The game is played from a side view. The player explores a ruined castle, collecting keys and "
    "avoiding traps, and can save only at certain points.",
    "Copper conducts heat and electricity well, and is easily drawn into wire. In damp air it "
    "slowly forms a green layer that protects the metal beneath.",
    "The highway begins at a junction south of the city and runs east through farmland for 40 "
    "miles. It was paved in the 1950s and widened in 1987.",
    "When the king died without an heir, the throne was claimed by both his cousin and his "
    "son-in-law. The war between them lasted for nine years.",
    "The function takes a list of file names and returns a dictionary. If a file cannot be read, "
    "it logs a warning and moves on to the next one.",
    "Prices rose more slowly last month than at any time in two years, according to official "
    "figures, which raises the chance of a cut in interest rates.",
)
UNSEEN_PASSAGES = (
    "The island has been inhabited since the Bronze Age. Its population peaked at about 900 in "
    "1861, and has declined steadily ever since.",
    "Police said that the road would stay closed until the evening while the lorry was removed. "
    "No one was seriously hurt in the accident.",
    "The old man folded the letter twice and put it in his coat. For a long while he stood at the "
    "window, watching the boats come in.",
    "The ship was laid down in 1911 and launched the next year. She served with the northern "
    "fleet throughout the war, and was scrapped in 1923.",
    "Cells in the outer layer divide rapidly and are replaced every few weeks. Those beneath them "
    "store fat and help to keep the body warm.",
    "She studied law before entering politics, and was first elected to parliament in 1979. She "
    "later served as minister of transport for five years.",
    "Filming began in Toronto in June and lasted ten weeks. The director cut nearly half an hour "
    "after test audiences found the plot confusing.",
    "Plant the bulbs in autumn, about twice as deep as they are tall. They need little water until "
    "the first shoots appear in early spring.",
    "The visitors led by six points at half time, but conceded twice in the last ten minutes. It "
    "was their third defeat in four matches.",
    "We propose a simple method for estimating the error, and test it on three sets of data. It "
    "is as accurate as earlier methods, and much faster.",
    "The temple was dedicated to the goddess of the harvest. Only its foundations and four "
    "columns survive, along with fragments of a carved frieze.",
    "Tickets go on sale on Friday at nine o'clock. Members may book a day earlier, and children "
    "under five are admitted free of charge.",
)
UNSEEN_EXCHANGES = (
    ("What causes the tides?", "Mostly the Moon's gravity, which pulls the oceans towards it."),
    ("How do I keep a plant alive?", "Give it light, and water it only when the soil is dry."),
    ("Who was Marie Curie?", "A Polish-born physicist who won two Nobel Prizes for her work."),
    ("Name three board games.", "Chess, Scrabble and Monopoly are three of the best known."),
    ("What is a mortgage?", "It is a loan for buying a home, which is paid back over many years."),
    ("Is a whale a fish?", "No. Whales are mammals: they breathe air and feed their young milk."),
    ("Where should I go in Japan?", "Start with Tokyo, then take the fast train to Kyoto."),
    ("What does a compiler do?", "It translates source code into a form that a machine can run."),
    ("How long is a marathon?", "A little over 42 kilometres, or about 26 miles."),
    ("Why do leaves turn red?", "Their green pigment breaks down in autumn, and others show."),
    ("How do I learn the guitar?", "Learn a few open chords, and practise a little every day."),
    ("When did the Berlin Wall fall?", "In November 1989. Germany was reunited the next year."),
)


def _kinds(
    exchanges: Sequence[tuple[str, str]], passages: Sequence[str]
) -> dict[str, list[Sample]]:
    return {
        "answers": [Sample("", (Turn("user", q), Turn("assistant", a))) for q, a in exchanges],
        "prose": [Sample("", text=text) for text in passages],
    }


# Steering is fitted to spare the first, and its cost is stated on the second.
SPARED, UNSEEN = _kinds(EXCHANGES, PASSAGES), _kinds(UNSEEN_EXCHANGES, UNSEEN_PASSAGES)
