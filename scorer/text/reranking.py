"""Prompts that ask a causal model whether each document answers a query."""

from collections.abc import Sequence

from scorer.errors import about_item
from scorer.text import labels, prompts, templates
from scorer.text.labels import Plan, Question
from scorer.text.markup import Markup
from scorer.text.prompts import Framing
from scorer.text.vocabulary import Tokenizer


def plan(
    tokenizer: Tokenizer,
    framing: Framing,
    template: str,
    answers: Sequence[str],
    query: str,
    documents: Sequence[str],
) -> list[Plan]:
    vocabulary = tokenizer.vocabulary
    markup = Markup(tokenizer, [template, vocabulary.chat_template])
    tokens = {name: text or "" for name, text in templates.special_tokens_of(vocabulary).items()}

    def render(query: str, document: str) -> str:
        variables = tokens | {"query": query, "document": document}
        return templates.run(template, variables, "rerank.template")

    prompts.check_sources(vocabulary, framing, [query], "query")
    harmless, query, questions, size = render("query", "document"), markup.escape(query), [], 0
    for index, document in enumerate(documents):
        with about_item(index):
            framing.characters.check(len(document))
            prompt = render(query, markup.escape(document))
            markup.check(prompt, harmless)
        # Each prompt repeats the query, so a short request can expand to very much text.
        prompts.check_size(framing, size := size + len(prompt))
        questions.append(Question([prompt], answers))
    return labels.plan(markup, framing, questions)
