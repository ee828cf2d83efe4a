"""Scores a multiple-choice question the way lm-eval does: with echo and logprobs."""

import json
import math
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request

QUESTION = "Question: Which gas do plants take from the air to make their food?\nAnswer:"
CHOICES = [" oxygen", " carbon dioxide", " nitrogen", " helium"]

# Ignores HTTP_PROXY, which would send our requests for 127.0.0.1 to another machine.
_loopback = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask(url, body=None):
    with _loopback.open(url, body and json.dumps(body).encode()) as response:
        return json.load(response)


def wait_until_healthy(url, process, log):
    while process.poll() is None:
        try:
            return ask(f"{url}/health")
        except urllib.error.HTTPError as error:
            if "cannot serve" in (message := json.load(error)["error"]["message"]):
                sys.exit(message)
        except OSError:
            pass
        time.sleep(0.2)
    log.seek(0)
    sys.exit(f"{log.read()[-2000:]}\nThe servers did not start.")


def rank(url):
    prompts = [QUESTION + choice for choice in CHOICES]
    reply = ask(
        f"{url}/v1/completions", {"prompt": prompts, "echo": True, "logprobs": 0, "max_tokens": 0}
    )
    scores = []  # for each choice, the sum over the tokens that come after the question
    for choice in reply["choices"]:
        entries = zip(*map(choice["logprobs"].get, ("text_offset", "token_logprobs")), strict=True)
        scores.append(sum(logprob for offset, logprob in entries if offset >= len(QUESTION)))
    total = sum(map(math.exp, scores))
    print(f"\n{QUESTION}\n\n  logprob  share  choice")
    for score, choice in sorted(zip(scores, CHOICES, strict=True), reverse=True):
        print(f"  {score:7.3f}  {math.exp(score) / total:5.0%} {choice}")


def main(llama_server, model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = ["scoreproxy", "--listen", address, "--", llama_server, "-m", model, "-c", "2048"]
    print("==>", *command, file=sys.stderr)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_until_healthy(f"http://{address}", process, log)
            rank(f"http://{address}")
        except urllib.error.HTTPError as error:
            sys.exit(error.read().decode())
        finally:
            process.terminate()
            process.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
