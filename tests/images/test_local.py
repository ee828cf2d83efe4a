"""What only the local engine does."""

import os

import numpy as np
import pytest

from proxy.models.mirror import mirror_of
from proxy.upstream.flags import Flags
from scorer import Scorer
from scorer.errors import LoadError, Unsupported
from scorer.identity import FileVersion
from scorer.images import decoding
from scorer.llama.header import GgufHeader
from scorer.llama.image_engine import ImageEngine
from scorer.llama.model import LlamaModel
from scorer.llama.placement import Layout
from scorer.llama.projector import Projector
from scorer.options import ScorerOptions, ScorerSettings, UpstreamServer
from scorer.server.props import Props
from scorer.work import Span, Work
from support import servers
from support.replies import assert_error
from support.vision import drawn, part, user, write

CHAT = "/v1/chat/completions"
IMAGE = 10**6
ASKED = [user(part(drawn("red")), "what is it")]


def engine_of(model, server=None):
    options = ScorerOptions.of(str(model), ScorerSettings(threads=1), server=server)
    return ImageEngine(LlamaModel(options, GgufHeader.of_model(options), Layout()), options)


def run(engine, projector, spans, **fields):
    images = {IMAGE: decoding.of_picture(drawn("red"))}
    file = FileVersion.of(str(projector))
    engine.submit(0, Work(spans, images=images, projector=file, max_length=4096, **fields))
    while not (replies := engine.step()):
        pass
    return replies[0].value


@pytest.mark.parametrize("family", ["gemma", "qwen", "hybrid"])
def test_four_choices_of_three_questions_encode_an_image_once(files, family, monkeypatch):
    (model, projector), encoded, encode = files[family], [], Projector.encode
    monkeypatch.setattr(Projector, "encode", lambda *given: encoded.append(1) or encode(*given))
    questions = [[300, IMAGE, 310 + n, 320, 330] for n in range(3)]
    spans = [Span.of([*asked, 400 + n, 410], 5) for asked in questions for n in range(4)]
    engine = engine_of(model)
    results = run(engine, projector, spans)
    image = results[0].added_positions + 1
    assert len(encoded) == 1
    assert engine.tokens_decoded == 1 + image + 3 * 2 + 12 * 2

    run(engine, projector, [Span.of([301, IMAGE, 310, 320], 3)])  # its KV is of no use here
    assert len(encoded) == 1
    for span, result in list(zip(spans, results, strict=True))[::5]:
        (alone,) = run(engine, projector, [span], use_cache=False)
        assert alone.cached_tokens == 0
        assert alone.scores.logprobs.tobytes() == result.scores.logprobs.tobytes()


def test_a_prompt_that_outgrows_the_context_scores_as_its_parts_do(files):
    (model, projector), text = files["qwen"], np.random.default_rng(0).integers(300, 900, 2200)
    engine, ids = engine_of(model), [300, IMAGE, *text]
    (whole,) = run(engine, projector, [Span.of(ids, 2000)])
    (end,) = run(engine, projector, [Span.of(ids, 2199)])
    assert end.cached_tokens > 1900
    assert end.scores.logprobs == pytest.approx(whole.scores.logprobs[-3:], abs=2e-2)


def test_an_image_that_is_not_causal_is_held_to_llama_servers_batch(files, monkeypatch):
    (model, projector), limits, load = files["gemma"], [], Projector.__init__
    monkeypatch.setattr(
        Projector, "__init__", lambda *given: limits.append(given[-1]) or load(*given)
    )
    engine = engine_of(model, UpstreamServer(2048, 2048, batch=16))
    for _ in range(2):  # this projector has one size, so it must not be loaded again and again
        assert run(engine, projector, [Span.of([IMAGE, 3, 4], 2)])[0].added_positions > 16
    assert limits == [None, 16]


def test_text_needs_no_projector_and_keeps_its_bits(files, tmp_path, monkeypatch):
    (model, projector), pair = files["gemma"], ([user("what is it")], " a dot")
    with Scorer(model, threads=1) as blind:
        expected = blind.score([pair]), blind.fingerprint
        with pytest.raises(Unsupported, match="mmproj"):
            blind.score([(ASKED, " a")])
    monkeypatch.setenv("MTMD_CPP_LIB", str(tmp_path))
    with Scorer(model, threads=1, mmproj=projector) as lacking:
        with pytest.raises(Unsupported, match=r"no libmtmd.*LLAVA_BUILD"):
            lacking.score([(ASKED, " a")])
        assert (lacking.score([pair]), lacking.fingerprint) == expected


def test_another_models_projector_is_refused(tmp_path):
    model, projector = write(tmp_path, "gemma", width=32)
    failure = run(engine_of(model), projector, [Span.of([IMAGE, 3, 4], 2)])
    assert isinstance(failure, LoadError) and "this model's own" in str(failure)


def test_the_gaps_of_a_split_character_are_filled(running):
    proxy, emoji = running("qwen", "local"), [3 + byte for byte in "😀".encode()]
    fields = {"messages": ASKED, "grammar": 'root ::= "😀"', "max_tokens": 4, "logprobs": True}
    reply = proxy.ask(CHAT, **fields)["choices"][0]["logprobs"]["content"]
    (theirs,) = proxy.upstream.ask(CHAT, **fields)["choices"][0]["logprobs"]["content"]
    assert [entry["id"] for entry in reply] == emoji
    item = {"messages": ASKED, "continuations": [emoji]}
    (scored,) = proxy.ask("/scoreproxy/score", items=[item], logprobs=0)["results"][0]
    expected = scored["logprobs"]["token_logprobs"]
    assert [entry["logprob"] for entry in reply] == pytest.approx(expected, abs=5e-3)
    assert expected[-1] == pytest.approx(theirs["logprob"], abs=5e-3)
    # llama-server takes no prompt that ends inside a character.
    refused = running("qwen", "server").post("/scoreproxy/score", {"items": [item]})
    assert_error(refused, 501, "local engine")


def test_llama_servers_projector_and_its_settings_are_mirrored(tmp_path):
    (snapshot := tmp_path / "snapshots" / "c0").mkdir(parents=True)
    (projector := snapshot / "mmproj-F16.gguf").touch()
    props, model = Props("", "", 2048, has_vision=True), str(snapshot / "m-Q8_0.gguf")
    for words in (["-mm", str(projector)], ["-hf", "an-org/repo"]):
        flags = Flags([*words, "--image-max-tokens", "16"], {"LLAMA_ARG_UBATCH": "64"})
        mirror = mirror_of(ScorerSettings(image_min_tokens=4), flags, None, props, model)
        settings = mirror.settings
        assert settings.mmproj == str(projector) and mirror.server.batch == 64
        assert (settings.image_min_tokens, settings.image_max_tokens) == (4, 16)


def test_an_image_of_another_length_than_llama_servers_is_noticed(running):
    proxy = running("qwen", "local")  # with a lower image_max_tokens than llama-server's
    asked = {"messages": [user(part(drawn("red", size=(224, 224))), "so")], "max_tokens": 1}
    response = proxy.post(CHAT, asked | {"prompt_logprobs": 0, "logit_bias": [[300, 100]]})
    assert_error(response, 409, "positions here")


def test_a_full_device_makes_room_for_the_projector(files, caplog):
    caplog.set_level("WARNING", "scorer")
    (model, projector), pair = files["gemma"], (ASKED, " a dot")
    # A CPU's RPC server reports all of the machine's memory as free.
    margin = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") - 2**28
    with servers.rpc_server() as device:
        own = {"mmproj": projector, "threads": 1, "rpc": device.endpoint}
        with Scorer(model, device_margin=margin, **own) as tight:
            assert tight.load().gpu_layers == 3
            (moved,) = tight.score([pair])
            assert tight.load().gpu_layers == 0 and "room on the device" in caplog.text
        with Scorer(model, **own) as roomy:
            assert roomy.score([pair])[0].logprob == pytest.approx(moved.logprob, abs=2e-2)
            assert roomy.load().gpu_layers == 3
