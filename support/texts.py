"""Prompts for the tests."""

import random

STORY = (
    "The ferry left at dawn with eleven passengers, two goats and a crate of lemons. Halfway "
    "across, the engine coughed and stopped, and the captain, who had never learned to swim, "
    "asked whether anyone knew about diesel. A girl of nine said that she did. She borrowed a "
    "hairpin, cleared the fuel line, and was paid in lemons. Years later she ran the shipyard, "
    "and every boat that she launched carried a small yellow fruit painted under its name. "
    "Visitors often asked why, and she gave each of them a different answer: luck, scurvy, a bet "
    "that she had lost in 1987. Only the old captain knew, and he was too proud to tell."
)


def random_ids(seed, length):
    return random.Random(seed).choices(range(700, 30000), k=length)


def prompt_tree(seed, count, longest_branch):
    """Prompts of which each forks off an earlier one at a random place, shuffled."""
    generator = random.Random(seed)
    prompts = [random_ids(seed, 2 * longest_branch)]
    while len(prompts) < count:
        stem = generator.choice(prompts)
        branch = random_ids(generator.random(), generator.randint(1, longest_branch))
        prompts.append(stem[: generator.randint(1, len(stem))] + branch)
    generator.shuffle(prompts)
    return prompts


def distinct_prefixes(prompts):
    return len({tuple(ids[:end]) for ids in prompts for end in range(1, len(ids) + 1)})


def few_shot_questions(seed):
    generator, words = random.Random(seed), STORY.replace(",", "").replace(".", "").split()

    def sentence():
        start = generator.randrange(len(words) - 14)
        return " " + " ".join(words[start : start + generator.randint(6, 14)])

    preamble = "".join(f"Q:{sentence()}?\nA:{sentence()}.\n\n" for _ in range(5))
    questions = [f"{preamble}Q:{sentence()}?\nA:" for _ in range(12)]
    return [(question, sentence() + ".") for question in questions for _ in range(4)]
