"""Inspect AI itself, and the requests of HELM, NeMo Evaluator and TRL."""

import inspect_ai
import numpy as np
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser, GenerateConfig
from inspect_ai.scorer import perplexity, target_perplexity

from support import oracle
from support.replies import as_bytes

QUESTION, TARGET = "Owls hunt at", " night, silently"


def inspect_scores(proxy, provider, input, tmp_path, **config):
    task = inspect_ai.Task(
        dataset=[Sample(input, metadata={"target_text": TARGET})],
        scorer=[perplexity(), target_perplexity()],
        config=GenerateConfig(prompt_logprobs=1, max_tokens=1, max_retries=0, **config),
    )
    (log,) = inspect_ai.eval(
        task,
        model=f"{provider}/any",
        model_base_url=f"{proxy.url}/v1",
        model_args={"api_key": "none"},
        log_dir=str(tmp_path),
        display="none",
    )
    assert log.status == "success", log.error
    return [log.samples[0].scores[name].value for name in ("perplexity", "target_perplexity")]


def losses(text):
    scores = oracle.scores("smol", oracle.encode(text))
    return [-scores.mean(), -scores[-len(oracle.encode(TARGET)) :].mean()]


@pytest.mark.parametrize("provider", ["vllm-completions", "openai-api-completions/local"])
def test_inspect_through_completions(smol, provider, tmp_path):
    actual = inspect_scores(smol, provider, QUESTION + TARGET, tmp_path)
    oracle.assert_close(actual, losses(QUESTION + TARGET), 5e-3)


def test_inspect_through_chat(smol, tmp_path):
    messages = [ChatMessageUser(content="When?"), ChatMessageAssistant(content=QUESTION + TARGET)]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    actual = inspect_scores(smol, "vllm", messages, tmp_path, extra_body=flags)
    rendered = f"<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n{QUESTION}{TARGET}"
    oracle.assert_close(actual, losses(rendered), 5e-3)


def test_helm_reads_tokens_and_scores(tiny):
    text = "It’s a 🦩"
    neutral = {"top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "stop": None, "n": 1}
    reply = tiny.complete(
        text, echo=True, logprobs=1, best_of=1, max_tokens=0, temperature=0.0, **neutral
    )
    arrays = reply["choices"][0]["logprobs"]
    raw = map(as_bytes, arrays["tokens"])
    assert b"".join(raw).decode() == reply["choices"][0]["text"] == text
    assert reply["usage"]["completion_tokens"] == 0
    oracle.assert_close(arrays["token_logprobs"][1:], oracle.scores("tiny", oracle.encode(text)))


def test_nemo_finds_the_continuation_by_its_offset(spm):
    arrays = spm.echo(QUESTION + TARGET, max_tokens=0)
    pairs = zip(arrays["text_offset"], arrays["token_logprobs"], strict=True)
    found = [score for offset, score in pairs if offset >= len(QUESTION)]
    ids, start = spm.tokenize(QUESTION + TARGET), len(spm.tokenize(QUESTION))
    oracle.assert_close(found, oracle.scores("spm", [1, *ids])[start:])


def test_trl_reads_a_hundred_ranked_alternatives(tiny):
    sequences = [oracle.encode(QUESTION + TARGET), oracle.encode(QUESTION)]
    reply = tiny.complete(sequences, prompt_logprobs=100, max_tokens=1, temperature=1.0)
    for ids, choice in zip(sequences, reply["choices"], strict=True):
        assert choice["logprobs"] is None and choice["prompt_logprobs"][0] is None
        for token, row, entry in zip(
            ids[1:], oracle.rows("tiny", ids), choice["prompt_logprobs"][1:], strict=False
        ):
            ranked = sorted(entry.values(), key=lambda value: value["rank"])[:100]
            oracle.assert_close([value["logprob"] for value in ranked], np.sort(row)[::-1][:100])
            assert entry[str(token)]["rank"] == pytest.approx((row >= row[token]).sum(), rel=0.02)
