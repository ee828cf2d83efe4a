"""The verdict, the Markdown and the page, on made-up measurements."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import special

from scorer.compare.analysis import summary
from scorer.compare.inputs.corpus import Corpus, Window
from scorer.compare.inputs.models import Identity
from scorer.compare.inputs.questions import ANSWER
from scorer.compare.measuring import bounds, divergence
from scorer.compare.measuring.noise import Noise
from scorer.compare.measuring.passes import TOKEN
from scorer.compare.measuring.reference import Header
from scorer.compare.measuring.shelf import Measured
from scorer.compare.reporting import findings, markdown, report, tables
from scorer.compare.results import Difference, TokenizerCheck
from scorer.scores import Scores
from support.compare import assert_all_in_view, browser_page

NAMES = [f"Meta-Llama-3.1-8B-Instruct-{kind}.gguf" for kind in ("Q4_K_M", "Q8_0", "IQ2_XXS")]
MARKUP = "<img src=x>|[a](b) *c* _d_ `e` &amp; $f$ \\ http://g.example #1.gguf"
SPEC = SimpleNamespace(shown_address=None)
WORDS = [f" word{number}".encode() for number in range(500)]


def random_windows(count, length=440):
    return list(np.random.default_rng(0).integers(500, size=(count, length), dtype=np.int32))


def compared(means, windows=None, words=WORDS, bounded=(), differs=(), floor=1e-4, outlier=(0, {})):
    """`means` has each candidate's mean KL, by its name."""
    windows = random_windows(24) if windows is None else windows
    windows = [Window(ids, np.arange(len(ids)) > 0, 0, n) for n, ids in enumerate(windows)]
    tokens, none = np.concatenate([w.tokens[1:] for w in windows]), np.empty(0, ANSWER)
    predictions = np.array([(-1 - t / 200, t, -0.5) for t in tokens], divergence.PREDICTION)

    def identity(name, size):
        own = {"size_bytes": int(size), "bits_per_weight": size / 1e9}
        return Identity(name=name, system_fingerprint=f"sp-{int(size):016x}", settings={}, **own)

    header = Header(
        model=identity("F16.gguf", 16e9),
        add_bos=False,
        files=["wiki.txt"],
        notes=[],
        llama_cpp_python="",
        noise_floor=Noise(kl=floor, tokens=1000),
    )
    corpus = Corpus(words, [False] * len(WORDS), windows, header.files)
    saved = SimpleNamespace(corpus=corpus, header=header, predictions=predictions, answers=none)
    outcomes = [Measured(SPEC, header.model, libraries={"llama_cpp_python": ""})]
    for name, mean in means.items():
        found = [Difference("tokens", "tokenizes otherwise", "tokenizes otherwise")] * (
            name in differs
        )
        kl = mean * np.random.default_rng(0).exponential(size=len(WORDS))[tokens]
        kl[tokens == outlier[0]] += outlier[1].get(name, 0)
        own = np.array([(*p, value) for p, value in zip(predictions, kl, strict=True)], TOKEN)
        about = {"is_served": name in bounded, "tokenizer": TokenizerCheck(["tokens"], found)}
        outcomes.append(Measured(SPEC, identity(name, 2e9 / mean**0.2), tokens=own, **about))
    findings.add_to(found := summary.summarise(outcomes, [], {}, saved))
    return found


@pytest.mark.quick
def test_a_text_that_is_too_short_for_intervals_still_gives_the_order():
    found = compared({"far": 0.5, "near": 0.01}, random_windows(3))
    assert found.tokens == 1317 and "95%" not in tables.scope(found)
    assert "too few for intervals" in found.findings[0]
    assert found.findings[1].index("near (0.01") < found.findings[1].index("far (0.5")
    assert found.closest == 1 and "cannot tell" not in " ".join(found.findings)


@pytest.mark.quick
@pytest.mark.parametrize("period", [440, 37, 600])
def test_windows_that_are_all_alike_give_no_interval(period):
    text = np.resize(random_windows(1, period)[0], 30 * 440)
    found = compared({"a": 0.1, "b": 0.11}, np.split(text, 30))
    first = found.candidates[0]
    assert first.kl.interval is first.perplexity.interval is first.top_agreement.interval is None
    assert not found.pairs[0].distinguishable and found.repeated_windows >= 28
    assert "repeat earlier ones" in found.notes[0]


@pytest.mark.quick
def test_copies_of_a_text_do_not_narrow_its_intervals():
    once, often = (compared({"a": 0.1}, random_windows(8) * copies) for copies in (1, 5))
    assert often.candidates[0].kl.interval == pytest.approx(once.candidates[0].kl.interval)


@pytest.mark.quick
def test_no_kl_figure_counts_a_windows_first_prediction():
    windows = [np.insert(window % 499, 1, 499) for window in random_windows(8)]
    found = compared({"near": 0.004, "far": 0.006}, windows, outlier=(499, {"near": 1.5}))
    near = found.candidates[0]
    assert near.kl.mean == pytest.approx(0.004, rel=0.1) and near.kl.max < 0.1
    assert near.files[0].kl == near.kl and near.kl_percentiles[-1][1] < 0.1
    assert near.kl_by_position[0].first == 2
    assert found.closest == 0 and found.pairs[0].kl_difference.value > 0


@pytest.mark.quick
def test_a_tokenizer_that_differs_comes_first_and_rounding_is_called_that():
    found = compared({"a": 1.5e-4, "b": 1.5e-4, "c": 0.1}, differs=["b"])
    assert found.findings[0] == "b tokenizes otherwise."
    assert "The KL of a and b is at most twice the noise floor" in found.findings[-1]


@pytest.mark.quick
def test_a_lower_bound_is_never_called_closer():
    found = compared({"served": 0.01, "file": 0.1}, bounded=["served"])
    assert found.closest is None and not found.pairs[0].distinguishable
    assert found.findings == [
        "The KL of served is only a lower bound, so it may be further than file."
    ]


@pytest.mark.quick
@pytest.mark.parametrize("noise", [0, 0.05, 2])
def test_the_bound_lies_under_the_exact_kl_at_every_token(noise):
    random = np.random.default_rng(0)
    logits = -random.uniform(1.2, 2.5, (100, 1)) * np.log(np.arange(1, 5001))
    p, q = (special.log_softmax(logits + random.normal(0, s, logits.shape), 1) for s in (0, noise))
    tokens, top = random.integers(5000, size=100), np.argsort(-q)[:, : bounds.TOP]
    rows = zip(p.astype("f4"), tokens, strict=True)
    sketches = np.concatenate([divergence.sample(*row, random.random(1)) for row in rows])
    shown = (q + random.uniform(-5e-4, 5e-4, (100, 1))).astype("f4")  # the server's normaliser
    scores = Scores(
        tokens, shown[range(100), tokens], tokens, top, np.take_along_axis(shown, top, 1)
    )
    ours, exact = bounds.divergence(sketches, scores), np.sum(np.exp(p) * (p - q), axis=1)
    assert (ours <= exact + 2e-7).all() and ours.mean() >= 0.8 * exact.mean()


@pytest.mark.quick
def test_the_markdown_is_a_table_whose_names_stay_text():
    found = compared({NAMES[0]: 0.03, MARKUP: 0.001, "1. - x": 0.5}, differs=["1. - x"])
    text = markdown.render(found)
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    inline = [token.children for token in tokens if token.children]
    assert {child.type for children in inline for child in children} == {"text"}
    shown = ["".join(child.content for child in children) for children in inline]
    row = shown[shown.index(f"{MARKUP} (closest)") :]
    kl = found.candidates[1].kl
    assert row[3] == "★ {} ({} to {})".format(*map(tables.nats, (kl.mean, *kl.interval)))
    assert shown[1] == "1. - x tokenizes otherwise." and f"| {NAMES[0]} |" in text
    assert "0.000100 (noise floor)" in shown and "Method" in shown
    assert "10,536 tokens of wiki.txt, in windows of up to 440" in text and "word1" not in text


@pytest.mark.quick
def test_a_moved_token_that_holds_part_of_a_character_is_shown_as_that_character():
    words = [bytes([byte]) for byte in "灿烂".encode()] + WORDS[6:]
    windows = [np.resize(np.arange(6, dtype=np.int32), 31)]
    found = compared({"a": 0.001}, windows, words, outlier=(4, {"a": 5}))
    moved = found.candidates[0].moved_most[0]
    assert (moved.before, moved.token, moved.after) == ("灿", "烂", "灿")


@pytest.mark.quick
def test_identical_candidates_draw_without_a_warning():
    with warnings.catch_warnings(action="error"):
        page = report.render(compared({"a": 0.1, "b": 0.1}, random_windows(1, 3)))
    assert page.count("<svg") == 2 and "closest, but not surely" in page


LEAST_TEXT = """() => Math.min(...[...document.querySelectorAll('svg text')].map(text => {
    const {a, b} = text.getScreenCTM();
    return parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
}))"""
COLOURS = """() => [...document.querySelectorAll('svg text, td, li, mark, .badge, .dot')]
    .filter(one => one.textContent).map(one => {
        const behind = e => (colour => colour.startsWith('rgba') ? behind(e.parentElement) : colour)
            (getComputedStyle(e).backgroundColor);
        return [getComputedStyle(one)[one.tagName == 'text' ? 'fill' : 'color'], behind(one)];
    })"""


def luminance(colour):
    channels = np.array(colour[4:-1].split(","), float) / 255
    return ((channels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722]


def test_the_page_shows_the_closest_at_a_glance_on_a_phone():
    means = dict(zip(NAMES, (0.03, 0.001, 0.5), strict=True))
    found = compared(means | {f"{NAMES[1]}:cache_type=q4_0": 0.02})
    with browser_page(viewport={"width": 390, "height": 664}) as page:
        page.set_content(report.render(found))
        best = page.locator(".ranking li").first
        assert best.inner_text()[0] == "1" and best.inner_text().split()[-4:] == [
            "7.96",
            "GB",
            "closest",
            tables.nats(found.candidates[1].kl.mean),
        ]
        assert NAMES[1] in best.inner_text() and page.locator(".badge").count() == 1
        assert best.bounding_box()["y"] + best.bounding_box()["height"] < 664
        assert NAMES[1] in page.locator("details[open] summary").inner_text()
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        assert page.evaluate(LEAST_TEXT) >= 11
        assert_all_in_view(page)
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            pairs = np.array([[*map(luminance, pair)] for pair in page.evaluate(COLOURS)]) + 0.05
            assert (pairs.max(axis=1) / pairs.min(axis=1)).min() >= 4.5
            assert (np.median(pairs[:, 1]) < 0.5) == (scheme == "dark")
