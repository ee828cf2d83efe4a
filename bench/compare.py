"""scoreproxy-compare: the error of its KL, and its results and cost beside llama-perplexity."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from scipy import special

from bench.common import megabytes, print_table, sampling, timed
from scorer.compare.inputs import models
from scorer.compare.inputs.selection import Given
from scorer.compare.measuring import passes
from scorer.compare.measuring.reference import SavedReference
from scorer.library import bulk
from scorer.reader import files
from scorer.system import usable_cores
from scorer.work import Span
from scripts import smollm2
from support import servers

_CONTEXT = 512


def named(options, model):
    return models.parse([Given(str(model), None)], f"threads={options.threads}")[0]


def command(options, *words):
    return python("-m", "scorer.compare", *words, "--settings", f"threads={options.threads}")


def python(*words):
    """Returns the seconds that it ran, and the peak MB of all its processes."""

    def memory():
        with suppress(psutil.NoSuchProcess):
            return megabytes([process, *process.children(recursive=True)])
        return 0

    line = [sys.executable, *map(str, words)]
    process = psutil.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    with sampling(memory, 0.2) as samples:
        seconds, (_, errors) = timed(process.communicate)
    assert process.returncode == 0, errors[-2000:]
    return seconds, max(samples)


def excerpt(options, folder, windows):
    """Writes a text of exactly this many full windows, repeating the input if it is short."""
    with named(options, options.reference).open() as scorer:
        assert scorer.framing.bos is None, "llama-perplexity cuts windows differently with BOS"
        text, count = files.read(options.text).strip(), windows * _CONTEXT
        text = "\n".join([text] * (count // len(scorer.tokenize(text)) + 1))
        (folder / "text").write_text(scorer.detokenize(scorer.tokenize(text)[:count]))
    return folder / "text"


def each_token(options, saved, model):
    """Our KL and agreement for each scored token."""
    candidate = named(options, model)
    with candidate.open() as scorer:
        measured = passes.measure(candidate, scorer, saved)
    return measured["kl"].astype(float), measured["best"] == saved.predictions["best"]


def full_rows(options, model, windows):
    """The scorer's logits at every position."""
    # The scoring process imports a reader by its module's name, which must not be `__main__`.
    from bench.compare import whole_row

    with named(options, model).open() as scorer:
        spans = [[Span(window.tokens, 1, reader=whole_row)] for window in windows]
        return [np.stack(result.row_values) for (result,) in bulk.read(scorer, spans)]


def whole_row(index, logits, normaliser):
    return logits.copy()


def in_float32(source):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)


def transformers_rows(model, windows):
    import torch

    return [model(torch.tensor([w.tokens.tolist()])).logits[0, :-1].numpy() for w in windows]


def transformers_pair(name, folder, windows):
    """Returns a GGUF of the model with noise on its weights, and its exact KL by Transformers."""
    import torch

    model = in_float32(source := smollm2.download(name))
    before = transformers_rows(model, windows)
    torch.manual_seed(0)
    for weights in model.model.layers.parameters():
        weights *= 1 + torch.randn_like(weights) / 8
    after = transformers_rows(model, windows)
    model.save_pretrained(folder / "noisy")
    shutil.copyfile(source / "config.json", folder / "noisy" / "config.json")
    smollm2.convert(folder / "noisy", folder / "noisy-F32.gguf", smollm2.tokenizer_metadata(source))
    return folder / "noisy-F32.gguf", exact(before, after)


def exact(reference, candidate):
    found = []
    for ours, theirs in zip(reference, candidate, strict=True):
        p, q = (special.log_softmax(rows.astype(float), axis=1) for rows in (ours, theirs))
        found.append(np.sum(np.exp(p) * (p - q), axis=1))
    return np.concatenate(found)


def errors(ours, truth):
    def off(statistic):
        return f"{statistic(ours) / statistic(truth) - 1:+.2%}"

    return {
        "tokens": len(truth),
        "exact mean KL": f"{truth.mean():.3g}",
        "mean": off(np.mean),
        "99th percentile": off(lambda values: np.percentile(values, 99)),
        "a token, median": f"{np.median(np.abs(ours / truth - 1)):.1%}",
    }


def error(options, folder):
    text, rows = excerpt(options, folder, 2), {}
    command(options, options.reference, "--text", text, "--save-reference", folder / "error.zip")
    with open(folder / "error.zip", "rb") as stream:
        saved = SavedReference(stream)
        windows = saved.corpus.windows
        reference = full_rows(options, options.reference, windows)
        for model in options.candidates:
            ours, _ = each_token(options, saved, model)
            rows[Path(model).name] = errors(
                ours, exact(reference, full_rows(options, model, windows))
            )
        if options.transformers:
            model, truth = transformers_pair(options.transformers, folder, windows)
            ours, _ = each_token(options, saved, model)
            rows["F32 with noise, against Transformers"] = errors(ours, truth)
    print_table("Error against full logits", rows)


def llama_perplexity(options, model, *flags):
    program = Path(servers.llama_server_program()).with_name("llama-perplexity")
    line = map(str, [program, "-m", model, "-c", _CONTEXT, "-t", options.threads, *flags])
    seconds, done = timed(lambda: subprocess.run([*line], capture_output=True, text=True))
    assert done.returncode == 0, done.stderr[-2000:]
    return seconds, done.stdout + done.stderr


def peer(options, folder):
    """Times whole commands, loading included. Only the first candidate is compared."""
    text, model = excerpt(options, folder, options.windows), options.candidates[0]
    logits, ours = ["--kl-divergence-base", folder / "logits"], folder / "peer.zip"
    their_saving, _ = llama_perplexity(
        options, options.reference, "-f", text, "--no-escape", *logits
    )
    our_saving, _ = command(options, options.reference, "--text", text, "--save-reference", ours)
    their_time, log = llama_perplexity(options, model, *logits, "--kl-divergence")
    our_time, _ = command(options, ours, model)
    with open(ours, "rb") as stream:
        saved = SavedReference(stream)
        windows, (kl, agrees) = saved.corpus.windows, each_token(options, saved, model)
    tokens = np.concatenate([window.tokens for window in windows])
    their_tokens = np.fromfile(folder / "logits", "<i4", len(tokens), offset=20)
    assert np.array_equal(their_tokens, tokens), "the two programs read different tokens"
    # llama-perplexity scores only the second half of each window.
    theirs = np.concatenate([np.flatnonzero(w.scored) for w in windows]) > _CONTEXT // 2

    def costs(count, file, saving, comparing):
        return {
            "tokens scored": count,
            "reference, kB a token": file.stat().st_size / count / 1e3,
            "saving it, ms a token": 1e3 * saving / count,
            "a candidate, ms a token": 1e3 * comparing / count,
        }

    def stated(label):
        return " ± ".join(re.search(rf"{label}: +([\d.]+) ± +([\d.]+)", log).groups())

    rows = {
        "llama-perplexity": costs(int(theirs.sum()), folder / "logits", their_saving, their_time)
        | {"mean KL": stated("Mean +KLD"), "same top, %": stated("Same top p")},
        "scoreproxy-compare": costs(len(kl), ours, our_saving, our_time)
        | {"mean KL": f"{kl[theirs].mean():.6f}", "same top, %": f"{agrees[theirs].mean():.3%}"},
    }
    print_table("KL and agreement on the tokens that both score", rows)


def original(options, folder):
    """The reference is a Transformers folder, and the first candidate is its F32 conversion."""
    text, saved_file, rows = excerpt(options, folder, 2), folder / "original.zip", {}
    _, peak = command(options, options.reference, "--text", text, "--save-reference", saved_file)
    with open(saved_file, "rb") as stream:
        saved = SavedReference(stream)
        windows = saved.corpus.windows
        reference = transformers_rows(in_float32(options.reference.partition(":")[0]), windows)
        for model in options.candidates:
            ours, _ = each_token(options, saved, model)
            truth = exact(reference, full_rows(options, model, windows))
            rows[Path(model).name] = errors(ours, truth)
    print_table(f"Against the original, which took {peak:,} MB", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (error, original, peer)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("text", type=Path, help="a text file, such as WikiText")
    parser.add_argument("reference", help="a model without BOS, such as SmolLM2")
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--windows", type=int, default=16, help="for peer")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument(
        "--transformers", metavar="NAME", help="for error: an F32 reference's, as in SmolLM2-135M"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[options.part](options, Path(folder))


if __name__ == "__main__":
    main()
