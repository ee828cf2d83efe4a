"""With no option set, a harness gets the served model's number or an error, and leaks no key."""

import json
import socket
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import requests

from proxy.harness.backend import ScoreproxyLM
from proxy.harness.plugin import PluginModel
from scorer import InputError, LoadError, Scorer, Unsupported
from support import models, oracle, servers

PAIR = "The sky is", " blue"


def request(*arguments):
    return [SimpleNamespace(args=arguments)]


def expected():
    return oracle.scores("tiny", oracle.encode("".join(PAIR)))[-1]


@contextmanager
def relay(server, change=lambda path, reply: reply, seen=None):
    """As nginx does, it answers under a Server header of its own. `change` may edit the JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if seen is not None:
                seen.append(self.headers["Authorization"])
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = requests.request(self.command, server.url + self.path, data=body)
            self.send_response(reply.status_code)
            self.end_headers()
            self.wfile.write(json.dumps(change(self.path, reply.json())).encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}"
        listener.shutdown()


def test_a_model_that_the_server_lacks_is_an_error(tiny):
    for opening in (
        lambda: ScoreproxyLM(tiny.url, model="other"),
        lambda: ScoreproxyLM(tiny.upstream.url, model="other"),
        lambda: Scorer(tiny.upstream.url, name="other"),
    ):
        with pytest.raises(InputError, match=r"no model other: it serves tiny\.gguf"):
            opening()
    with closing(ScoreproxyLM(tiny.url, model="tiny")) as lm:
        assert lm.get_model_info()["scored_name"] == "tiny"
    assert tiny.scores("a b", model="other")


def test_a_bare_server_behind_a_relay_is_scored_and_gets_no_key_that_it_did_not_ask_for(
    tiny, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-service")
    with relay(tiny.upstream, seen=(seen := [])) as url, closing(ScoreproxyLM(url)) as lm:
        ((score, _),) = lm.loglikelihood(request(*PAIR))
    assert score == pytest.approx(expected(), abs=oracle.TOLERANCE) and set(seen) == {None}


def test_an_address_needs_no_scheme(tiny):
    with Scorer(f"localhost:{tiny.upstream.port}") as scorer:
        assert scorer.score([PAIR])[0].logprob == pytest.approx(expected(), abs=oracle.TOLERANCE)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with pytest.raises(LoadError, match=f"nothing answers at http://127.0.0.1:{port}"):
        Scorer(f":{port}")


def without_pieces(path, reply):
    if path == "/tokenize":
        return {"tokens": [t["id"] if isinstance(t, dict) else t for t in reply["tokens"]]}
    return reply


def without_tokens(path, reply):
    return {k: v for k, v in reply.items() if k != "tokens"} if path == "/completion" else reply


@pytest.mark.parametrize(
    ("fork", "lack"), [(without_pieces, "with_pieces"), (without_tokens, "'tokens'")]
)
def test_a_fork_is_refused_with_what_it_lacks(tiny, fork, lack):
    with relay(tiny.upstream, fork) as url, pytest.raises(Unsupported, match=f"lacks {lack}"):
        Scorer(url)


def test_a_secret_in_lm_evals_arguments_is_refused(tiny):
    with pytest.raises(InputError, match="LLAMA_API_KEY"):
        ScoreproxyLM.create_from_arg_string(f"base_url={tiny.url},api_key=hush")
    with pytest.raises(InputError, match="password"):
        ScoreproxyLM.create_from_arg_obj({"base_url": f"http://me:hush@127.0.0.1:{tiny.port}"})


def test_generation_is_refused_under_the_servers_own_grammar():
    with servers.pair(models.path("tiny"), "--grammar", "root ::= [a-z]+") as proxy:
        with closing(ScoreproxyLM(proxy.url)) as lm:
            assert lm.loglikelihood(request(*PAIR))
            with pytest.raises(Unsupported, match="--grammar"):
                lm.generate_until(request("a", {"until": ["."], "max_gen_toks": 2}))


def test_a_prompt_is_not_cut_to_a_context_that_is_smaller_than_the_models(tiny):
    long = "word " * 2100
    with closing(ScoreproxyLM(tiny.url)) as lm:
        with pytest.raises(InputError, match=r"context of 2048 .* takes 16384"):
            lm.loglikelihood(request(long, "a"))
        with pytest.raises(InputError, match="larger -c"):
            lm.generate_until(request(long, {"until": ["."], "max_gen_toks": 2}))
    with closing(ScoreproxyLM(tiny.url, max_length=16)) as lm:
        assert lm.loglikelihood(request(long, "a"))
    with closing((plugin := PluginModel(tiny.url)).target):
        with pytest.raises(InputError, match="larger -c"):
            plugin.score([(plugin.encode(long), [5])])


def test_an_unknown_generation_argument_is_refused(tiny):
    with closing(ScoreproxyLM(tiny.url)) as lm, pytest.raises(InputError, match="mean top_p"):
        lm.generate_until(request("a", {"until": ["."], "topp": 0.5}))


def test_thinking_that_is_cut_off_is_not_the_answer(tiny):
    asked = request("a", {"until": [], "max_gen_toks": 3, "grammar": "root ::= [a-z]{200}"})
    for url in (tiny.url, tiny.upstream.url):
        with closing(ScoreproxyLM(url, think_end_token="</think>")) as lm:
            assert lm.generate_until(asked) == [""]
    with closing(ScoreproxyLM(tiny.url)) as lm:
        assert lm.generate_until(asked) != [""]
