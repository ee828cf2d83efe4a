"""Small tasks of our own, model-written and model-labelled."""

from datasets import Dataset

_QUESTIONS = [
    ("Which animal barks?", ["a dog", "a cat", "a goldfish"]),
    ("What do bees make?", ["honey", "honest mistakes", "cheese"]),
    ("Which city is written 東京?", ["Tokyo", "Toulouse", "a naïve 🦩"]),
    ("What is 2 + 2?", ["4", "5", "22"]),
]
_TEXTS = [
    "The baker rose at four, lit the oven, and fed the starter that her aunt had begun in 1961. "
    "By six the street smelled of bread, and by seven there was a queue of nurses at the door.",
    "Rain fell on the café roof.",
]


def questions(**_):
    return {"test": Dataset.from_list([{"question": q, "choices": c} for q, c in _QUESTIONS])}


def texts(**_):
    return {"test": Dataset.from_list([{"text": text} for text in _TEXTS])}


def sums(**_):
    words = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
    rows = [
        {"question": f"{a} + {b}", "choices": words[a + b - 1 - a % 3 :][:3], "answer": a % 3}
        for a in range(1, 7)
        for b in range(1, 7)
        if a + b <= 10
    ]
    return {"test": Dataset.from_list(rows[4:]), "shots": Dataset.from_list(rows[:4])}


def last_words(**_):
    """The first two end with the top token of the random model `tiny`."""
    texts = ["We took the remote", "Bees make customize", "It was late", "She ran a shipyard"]
    return {"test": Dataset.from_list([{"text": text} for text in texts])}
