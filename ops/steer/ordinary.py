"""Model-written exchanges on everyday subjects, which steering should leave as they are."""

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
