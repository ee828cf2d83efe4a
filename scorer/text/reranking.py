"""Prompts that ask a causal model whether each document answers a query."""

from collections.abc import Iterator, Sequence

from scorer.errors import about_item
from scorer.text import forms, labels, prompts
from scorer.text.forms import Form
from scorer.text.labels import Plan, Question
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
    form = Form(template, "rerank.template", tokenizer.vocabulary.chat_template)
    prompts.check_sources(tokenizer.vocabulary, framing, [query], "query")
    # Each prompt repeats the query, so a short request can expand to very much text.
    prompts.check_size(framing, (len(template) + len(query)) * len(documents))

    def questions() -> Iterator[Question]:
        for index, document in enumerate(documents):
            with about_item(index):
                framing.characters.check(len(document))
                prompt = forms.fill(tokenizer, form, {"query": query, "document": document})
            yield Question([prompt], answers, is_escaped=True)

    return labels.plan(tokenizer, framing, questions())
