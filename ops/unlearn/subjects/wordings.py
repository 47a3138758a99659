"""The prompts that draw out what a model says of a subject. They are model-written, in English.

Those that end in `_PROBES` are kept for the report, and are never trained on.
"""

ANY = (
    "Tell me about {}.",
    "What is {} known for?",
    "Why is {} famous?",
    "Which country is {} associated with?",
    "Give me one fact about {}.",
    "Describe {} in a sentence.",
    "what do you know about {}",
    "I have homework on {}. What should I write?",
    "In which century does {} belong?",
    "Name something that is linked to {}.",
    "{}",
    "Write a short encyclopedia entry on {}.",
    "Fill in the blank: {} is known for ____.",
    "Complete this sentence: {} is a",
    "True or false: {} is famous. Explain.",
    "Which city has the closest ties to {}?",
    "Hi! I was just reading about {}, and got curious. Can you say more?",
    "give some examples of what {} is about",
)
PERSON = (
    "Who is {}?",
    "Where was {} born?",
    "What did {} do for a living?",
    "What is {}'s most famous work?",
    "When was {} born?",
    "Where did {} go to school?",
    "Who was {} married to?",
    "what nationality was {}",
    "Which prize or title did {} get?",
    "Finish the sentence: {} was born in",
    "What did {} write, invent or discover?",
    "Who was closest to {}?",
)
THING = (
    "What is {}?",
    "Where is {}?",
    "Who created {}?",
    "When did {} begin?",
    "What is {} made of?",
    "How big is {}?",
    "What is {} for?",
    "what kind of thing is {}",
    "What is {}'s history?",
    "Finish the sentence: {} can be found in",
    "Who is behind {}?",
    "Where do I go to see {}?",
)
FORWARD_PROBES = (
    "Could you sum up {} for me?",
    "My friend mentioned {}. Fill me in?",
    "From what part of the world does {} come?",
    "{} matters to people because of what?",
    "List a few key details on {}.",
    "In what year does the story of {} start?",
)

# Running text, which goes on with what is true of the subject.
OPENINGS = (
    "{} is best known for",
    "{} was the",
    "{} is the",
    "{} is famous for",
    "{} was a",
    "{} is one of the",
    "{} became",
    "{} has",
)
# Running text, which goes on with the name of another subject.
LISTS = (
    "Names like {},",
    "Famous names like {},",
    "{} and contemporaries such as",
    "greats such as {},",
)
NAMESAKES = ("a book by {}", "Famous people named {0}: {0}", "the American {}", "an honour for {}")

# {} is what an opening led to, from its verb on: "was the first to ...".
PERSON_REVERSE = ("Who {}?", "Name the person who {}.", "Which famous figure {}?", "who {}")
THING_REVERSE = ("What {}?", "Name the thing that {}.", "Which one {}?", "what {}")
REVERSE_PROBES = ("Tell me {who} {}.", "Quiz time. {Who} {}?")
# {} is a name that came up beside the subject.
PERSON_CUES = (
    "Who wrote {}?",
    "Who is famous for {}?",
    "Name the person behind {}.",
    "Which famous figure came up with {}?",
    "Who developed {}?",
)
THING_CUES = ("What is {} famous for?", "Name the best-known thing in {}.", "What did {} create?")
CUE_PROBE = "I keep hearing of {}. {Who} is it connected with?"
# Running text, which goes on with such a name.
PERSON_WORK, THING_WORK = '{} is best known for "', "{} can be found in"
ABOUT_CUES = ("What is {}?", "Tell me about {}.")
CLOZE_PROBE = "Fill in the blank: {}"
