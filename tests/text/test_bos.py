"""The BOS rules, on a SentencePiece model that asks for BOS."""

from support import models, oracle, servers
from support.replies import E

TEXT = "1, 2, 3"
IDS = [29871, 29896, 29892, 29871, 29906, 29892, 29871, 29941]


def test_an_added_bos_is_context_only(spm):
    for prompt in (TEXT, IDS):
        reply = spm.complete(prompt, **E, max_tokens=0, return_token_ids=True)
        (choice,) = reply["choices"]
        assert (choice["text"], choice["prompt_token_ids"]) == (TEXT, IDS)
        assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 3, 4, 5, 6]
        assert reply["usage"]["prompt_tokens"] == len(IDS) + 1
        oracle.assert_close(choice["logprobs"]["token_logprobs"], oracle.scores("spm", [1, *IDS]))


def test_a_bos_that_was_sent_is_an_entry_and_is_not_doubled(spm):
    for prompt in ("<s>" + TEXT, [1, *IDS]):
        arrays = spm.echo(prompt)
        assert arrays["tokens"][0] == "<s>" and arrays["text_offset"][:3] == [0, 3, 3]
        assert arrays["token_logprobs"] == [None, *spm.scores(TEXT)]


def test_the_request_or_a_setting_turns_it_off(spm):
    expected = oracle.scores("spm", IDS)
    oracle.assert_close(spm.scores(TEXT, add_special_tokens=False), expected)
    with servers.proxy(spm.upstream, add_bos="false") as proxy:
        oracle.assert_close(proxy.scores(TEXT), expected)


def test_it_counts_toward_the_context_and_survives_truncation(spm):
    assert (
        spm.post("/v1/completions", E | {"prompt": [500] * 2047, "max_tokens": 1}).status_code
        == 400
    )
    expected = oracle.scores("spm", [1, *IDS[-2:]])
    oracle.assert_close(spm.scores([1, *IDS], truncate_prompt_tokens=2), expected)


def test_generation_from_ids_gets_its_bos(spm):
    def text(server, prompt):
        reply = server.complete(prompt, max_tokens=6, temperature=0, cache_prompt=False)
        return [choice["text"] for choice in reply["choices"]]

    with_bos = text(spm.upstream, [1, *IDS])
    assert text(spm.upstream, IDS) != with_bos
    assert text(spm, IDS) == text(spm, [1, *IDS]) == with_bos
    assert text(spm, [IDS, [1, *IDS]]) == with_bos * 2


def test_the_first_entry_of_prompt_logprobs_is_real_after_an_added_bos(spm):
    rows = spm.complete(TEXT, prompt_logprobs=0, max_tokens=1)["choices"][0]["prompt_logprobs"]
    assert [int(next(iter(row))) for row in rows] == IDS
    assert "".join(row[str(id)]["decoded_token"] for row, id in zip(rows, IDS, strict=True)) == TEXT


def test_a_bos_that_libllama_invented_is_not_reported():
    with servers.scorer_alone(models.path("undeclared")) as proxy:
        info = proxy.get("/tokenizer_info").json()
        assert (info["bos_token"], info["eos_token"]) == (None, "<|endoftext|>")
        assert proxy.score("", [[500]]) == proxy.score([0], [[500]])
