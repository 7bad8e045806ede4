"""Built-in prompts: a made-up journal whose names and numbers recur, so that answers lean on the cache."""

import random

_PEOPLE = ("the surveyor", "the cook", "the pilot", "the doctor", "the clerk", "the smith", "the ferryman")
_PLACES = ("the harbour", "the mill", "the north gate", "the orchard", "the quarry", "the lighthouse")
_GOODS = ("salt", "copper wire", "lamp oil", "barley", "blue glass", "rope", "tea", "wool", "paper", "figs")
_WEATHER = ("fog", "hail", "a dry wind", "steady rain", "early frost", "thunder", "a heat wave")
_SENTENCES = (
    "On day {number}, {person} carried {small} crates of {goods} to {place}.",
    "Because of {weather}, nobody could reach {place} until {person} found another road.",
    "A letter from {person} asked why the price of {goods} had risen to {number} coins.",
    "We argued for {small} hours about {goods}, and in the end {person} was proved right.",
    "The key to {place} is kept by {person}, in a box marked {number}.",
    "After {weather}, the children said that they had seen a stranger near {place}.",
    "It is an old custom here to trade {goods} at {place} and to tell a story afterwards.",
    "Nobody remembers who built {place}, though {person} claims that it took {number} weeks.",
    "What would happen if the {goods} ran out? I put the question to {person}, who only laughed.",
    "I could not sleep, so I walked to {place} and counted {number} steps on the way.",
)


def journal(rng: random.Random, words: int) -> str:
    """At least `words` words, and so at least as many tokens."""
    sentences: list[str] = []
    while words > 0:
        sentence = rng.choice(_SENTENCES).format(
            person=rng.choice(_PEOPLE),
            place=rng.choice(_PLACES),
            goods=rng.choice(_GOODS),
            weather=rng.choice(_WEATHER),
            number=rng.randrange(10, 1000),
            small=rng.randrange(2, 10),
        )
        sentences.append(sentence)
        words -= sentence.count(" ") + 1
    return " ".join(sentences)


def title(number: int) -> str:
    """Opens a prompt with a word of its own, so that groups part at their first token."""
    openings = ("Journal", "Diary", "Notes", "Log", "Report", "Record", "Account", "Letters")
    return f"{openings[number % len(openings)]} {number + 1}\n\n"
