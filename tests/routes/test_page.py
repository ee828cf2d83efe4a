"""Drives the page at /scoreproxy/ in headless Chromium, against real servers.

To use Firefox, set TEST_BROWSER=firefox. Firefox 157 needs `pip install playwright==1.60.0`,
because the pinned Playwright sends it a command that it does not know.
"""

import json
import math
import os
import re
import shutil

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from support import models, oracle, servers, vision

expect.set_options(timeout=30_000)

BROWSER = os.environ.get("TEST_BROWSER", "chromium")
IS_FIREFOX = "firefox" in BROWSER
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 664}
ALTERNATIVES_FIT = """() => {
    const tip = document.querySelector("#alternatives"), box = tip.getBoundingClientRect();
    const { clientWidth, clientHeight } = document.documentElement;
    return !tip.hidden && box.top >= 0 && box.left >= 0 && tip.scrollHeight <= tip.clientHeight
        && box.bottom <= clientHeight && box.right <= clientWidth;
}"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which(BROWSER)
    assert program, f"{BROWSER} is not on PATH"
    with sync_playwright() as playwright:
        if IS_FIREFOX:  # this channel drives an ordinary Firefox, not Playwright's own build
            yield playwright.firefox.launch(executable_path=program, channel="moz-firefox")
        else:
            yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(has_touch=True), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def start(page, server, form, **fields):
    """Opens a tab, fills in its fields and presses its button."""
    if page.url == "about:blank":
        page.goto(f"{server.url}/scoreproxy/")
    page.click(f"#tab-{form}")
    for name, value in fields.items():
        page.fill(f"#{name}", value)
    page.click(f"#{form} button >> nth=0")


def submit(page, server, form, **fields):
    start(page, server, form, **fields)
    expect(page.locator(f"#{form}")).to_have_attribute("aria-busy", "false")


def stop(page, form):
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(f"#{form}")).to_have_attribute("aria-busy", "false")
    expect(page.locator(f"#{form} .error")).to_be_empty()


def tap(target):
    """Playwright's tap does nothing in an ordinary Firefox, so there we click."""
    target.click() if IS_FIREFOX else target.tap()


def enter_key(page, key):
    page.fill("#key", key)
    page.keyboard.press("Enter")


def answer_with(page, *choices, ending="data: [DONE]\n\n"):
    """Replaces the server's stream, for cases that a healthy server cannot be made to send."""
    body = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    page.route("**/v1/completions", lambda route: route.fulfill(body=body + ending))


def arrays(*entries):
    tokens, scores, offsets = zip(*entries, strict=True)
    tops = [score and {token: score} for token, score, _ in entries]
    return {
        "tokens": tokens,
        "token_logprobs": scores,
        "text_offset": offsets,
        "top_logprobs": tops,
    }


def test_scoring_by_keyboard_shows_markup_as_text(page, tiny):
    text, fetched = "a🦩 <script>document.title='x'</script><img src=y>", []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(f"{tiny.url}/scoreproxy")
    page.fill("#text", text)
    page.keyboard.press("Control+Enter")
    scores = tiny.scores(text)
    expect(page.locator("#score .summary b")).to_have_text(
        f"{math.exp(-sum(scores) / len(scores)):.2f}"
    )
    assert page.text_content("#score .tokens") == text
    assert page.title() == "scoreproxy" and not page.locator("#score img, main script").count()

    for key in ("Tab", "Tab", "End"):
        page.keyboard.press(key)
    expect(page.locator("#alternatives tr.actual")).to_contain_text(f"{scores[-1]:.2f}")
    page.hover("#score .token >> nth=1")
    expect(page.locator("#alternatives table")).to_have_count(3)
    expect(page.locator("#model")).to_have_text("tiny.gguf")
    expect(page.locator("#engine")).to_have_text("local")
    assert all(url.startswith(tiny.url) for url in fetched)


def shares(page):
    rows = (row.locator("td").all_text_contents() for row in page.locator("#rank tbody tr").all())
    return {text: float(share.strip("<%")) for text, _, share, _ in rows}


def test_ranking_by_keyboard_shows_what_is_scored(page, tiny):
    page.goto(f"{tiny.url}/scoreproxy/")
    page.focus("#tab-score")
    page.keyboard.press("ArrowRight")
    page.fill("#question", "The\u00a0capital  of \nFrance is")
    page.fill("#choices", " Rome\n\n<b>fish</b> \nRome\nNew\u200b York")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#rank tbody tr")).to_have_count(3)
    assert shares(page).keys() == {"·Rome", "·<b>fish</b>", "·New‹U+200B›·York"}
    assert page.text_content("#asked") == "The‹U+00A0›capital··of·↵\nFrance is"


def test_stray_white_space_changes_no_ranking(page, tiny):
    row = oracle.rows("tiny", oracle.encode("The capital of France is"))[-1]
    weights = np.exp(row[oracle.encode(" Paris London")])
    expected = dict(zip(("·Paris", "·London"), 100 * weights / weights.sum(), strict=True))
    for space in ("", " ", "\u00a0", "\u200b", "\u3000", "\t"):
        choices = f"{space}Paris{space}\n London"
        submit(page, tiny, "rank", question=f"The capital of France is{space}", choices=choices)
        assert shares(page) == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize(
    ("question", "choices", "joint", "between"),
    [
        ("日本で一番大きい都市は", ["東京", "大阪", "京都"], "auto", ""),
        ('print("Hello, world', ['")', "s", "!"], "", ""),
        ("They sailed to the is", ["land", "thmus", "le"], "", ""),
        ("1. One\n2. Two", ["3", "4"], "\n", "\n"),
    ],
    ids=["japanese", "code", "inside a word", "line break"],
)
def test_a_share_is_that_of_the_whole_text(page, tiny, question, choices, joint, between):
    page.goto(f"{tiny.url}/scoreproxy/")
    page.click("#tab-rank")
    page.select_option("#joint", joint)
    submit(page, tiny, "rank", question=question, choices="\n".join(choices))
    texts = [oracle.encode(question + between + choice) for choice in choices]
    weights = np.exp([oracle.scores("tiny", ids).sum(dtype=float) for ids in texts])
    shown = ["↵" * len(between) + choice for choice in choices]
    expected = dict(zip(shown, 100 * weights / weights.sum(), strict=True))
    assert shares(page) == pytest.approx(expected, abs=0.5)
    assert [*shares(page).values()] == sorted(shares(page).values(), reverse=True)


def test_a_choice_without_tokens_is_refused_and_an_empty_question_is_not(page, tiny):
    submit(page, tiny, "rank", question="", choices="Owls")
    (expected,) = tiny.score("", ["Owls"])
    expect(page.locator("#rank tbody")).to_contain_text(f"{expected['logprob']:.2f}"[:-1])
    page.select_option("#joint", "")
    submit(page, tiny, "rank", question="The sky is", choices="blue\n\x04")
    expect(page.locator("#rank .error")).to_contain_text("no tokens for ‹U+0004›")
    expect(page.locator("#rank table")).to_be_hidden()


def test_a_stopped_generation_keeps_its_text_and_frees_llama_server(page, smol):
    start(page, smol, "generate", prompt="1, 2, 3,", temperature="0", length="1500")
    expect(page.locator("#generate .tokens")).to_contain_text("1, 2, 3, 4, 5")
    stop(page, "generate")
    smol.upstream.wait_until_idle()
    assert 5 <= page.locator("#generate .token:visible").count() < 1500
    expect(page.locator("#ending")).to_have_text("You stopped it.")


@pytest.mark.parametrize(
    ("form", "field", "activity"),
    [
        ("score", "text", "Scoring…"),
        ("rank", "question", "Ranking…"),
        ("generate", "prompt", "Generating…"),
    ],
)
def test_an_old_result_never_passes_for_a_new_one(page, tiny, form, field, activity):
    result = page.locator(f"#{form} section")
    submit(page, tiny, form)
    expect(result).to_have_css("opacity", "1")
    expect(page.get_by_text(activity)).to_be_hidden()
    page.fill(f"#{field}", "Another text")
    expect(result).to_have_css("opacity", "0.4")

    page.route(re.compile("/(completions|labels)$"), lambda route: None)  # never answers
    start(page, tiny, form)
    expect(page.get_by_text(activity)).to_be_visible()
    expect(result).to_have_css("opacity", "0.4")
    stop(page, form)
    expect(result).to_be_hidden()
    expect(page.locator("#legend")).to_be_hidden()

    page.unroute_all()
    submit(page, tiny, form)
    expect(result).to_be_visible()
    expect(result).to_have_css("opacity", "1")


def test_stop_ends_the_scorers_work_on_a_long_text(page, smol):
    before = smol.status()["tokens_decoded"]
    start(page, smol, "score", text="Stop this:" + " a" * 2000)
    servers.wait_until(lambda: smol.status()["tokens_decoded"] > before)
    stop(page, "score")
    servers.wait_until(lambda: smol.status()["queue_depth"] == 0)
    assert smol.status()["tokens_decoded"] - before < 2000


def test_a_generation_says_which_limit_ended_it(page, tiny):
    submit(page, tiny, "generate", temperature="0", length="3")
    expect(page.locator("#ending")).to_contain_text("as many tokens as you asked for")
    submit(page, tiny, "generate", prompt=" a" * 2031, length="64")
    expect(page.locator("#ending")).to_contain_text("the context is full")


def test_the_end_token_is_explained(page):
    with servers.pair(models.path("tiny"), "--grammar", 'root ::= "a"') as proxy:
        submit(page, proxy, "generate")
        expect(page.locator("#generate .token")).to_have_text(["a", "∎"])
        expect(page.locator("#ending")).to_contain_text("end token, shown as ∎")


def test_the_header_follows_llama_server(page):
    with servers.pair(models.path("tiny"), limits_health_timeout=1) as proxy:
        page.goto(f"{proxy.url}/scoreproxy/")
        expect(page.locator("#status:not(.alarm)")).to_have_text("running")
        psutil.Process(proxy.upstream.process.pid).suspend()
        expect(page.locator("#status.alarm")).to_have_text("llama-server is frozen")
        proxy.upstream.stop()
        expect(page.locator("#status.alarm")).to_have_text("llama-server is down")
        submit(page, proxy, "generate")
        expect(page.locator("#generate .error")).to_contain_text("could not connect")
        assert "Error" not in page.text_content("#generate .error")
    expect(page.locator("dd")).to_have_text(["no connection", *"–" * 5])


def test_a_key_that_llama_server_cannot_check_does_not_look_accepted(page):
    with servers.pair(models.path("tiny"), "--api-key", "k", upstream_api_key="k") as proxy:
        page.goto(f"{proxy.url}/scoreproxy/")
        expect(page.locator("#status")).to_have_text("locked")
        proxy.upstream.stop()
        enter_key(page, "wrong")
        expect(page.locator("#unlock .error")).to_contain_text("The key could not be checked")
        expect(page.locator("#unlock")).to_be_visible()
        expect(page.locator("#status")).to_have_text("llama-server is down")
        page.reload()
        expect(page.locator("#status")).to_have_text("llama-server is down")


def test_a_key_is_checked_as_soon_as_llama_server_is_back(page):
    with servers.pair(models.path("tiny"), "--api-key", "k", upstream_api_key="k") as proxy:
        page.goto(f"{proxy.url}/scoreproxy/")
        proxy.upstream.stop()
        enter_key(page, "k")
        expect(page.locator("#unlock .error")).to_contain_text("could not be checked")
        with servers.llama_server(models.path("tiny"), "--api-key", "k", port=proxy.upstream.port):
            expect(page.locator("#unlock")).to_be_hidden()
            expect(page.locator("#status")).to_have_text("running")


def test_a_key_is_asked_for_and_errors_are_shown(page):
    with servers.scorer_alone(models.path("tiny"), api_key="sesame") as proxy:
        page.goto(f"{proxy.url}/scoreproxy/")
        submit(page, proxy, "score")
        expect(page.locator("#score .error")).to_contain_text("key")
        enter_key(page, "wrong")
        expect(page.locator("#unlock")).to_contain_text("refused")
        enter_key(page, "sesame")
        expect(page.locator("#unlock")).to_be_hidden()
        assert not any(page.locator(".error").all_text_contents())
        page.get_by_role("button", name="Score").click()
        expect(page.locator("#score .summary")).to_contain_text("Perplexity")
        page.click("#tab-generate")
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#generate .error")).to_contain_text("needs llama-server")
        assert "max_tokens" not in page.text_content("#generate .error")

        page.evaluate("sessionStorage.clear()")
        expect(page.locator("#unlock")).to_be_visible()
    submit(page, proxy, "score")
    expect(page.locator("#score .error")).to_contain_text("does not answer")
    page.press("#key", "Enter")
    expect(page.locator("#unlock .error")).to_contain_text("does not answer")


@pytest.mark.parametrize("window", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_alternatives_lie_inside_the_window(page, tiny, window):
    page.set_viewport_size(window)
    submit(page, tiny, "score", text="日本語のテキスト、鬱。 🦔" + "\nline" * 14 + " 鬱")
    for token in page.locator("#score .token").all():
        token.focus()
        assert page.evaluate(ALTERNATIVES_FIT), token.text_content()
    parts = page.locator("#alternatives .part")
    assert parts.count() > 2 and parts.locator("tr.actual").count() == parts.count()
    expect(parts.last).to_contain_text(f"Token {parts.count()} of {parts.count()}")
    expect(parts.last.locator("tr.actual td").first).to_have_text("‹B1›")
    assert "bytes:" not in page.text_content("#alternatives")


def test_generate_colours_and_counts_split_characters_as_score_does(page, smol):
    def surprises(form):
        boxes = page.locator(f"#{form} .token").all()
        return [box.evaluate("box => +box.style.getPropertyValue('--surprise')") for box in boxes]

    submit(page, smol, "score", text="😀" * 15)
    submit(page, smol, "generate", prompt="😀" * 8, temperature="0", length="21")
    assert page.locator("#generate .token").all_text_contents() == ["😀"] * 7
    assert surprises("generate") == pytest.approx(surprises("score")[-7:], abs=0.005)
    expect(page.locator("#generate .summary")).to_contain_text("generated tokens only")
    expect(page.locator("#generate .summary")).to_contain_text("21 tokens scored")
    expected = math.exp(-oracle.scores("smol", oracle.encode("😀" * 15))[-21:].mean())
    assert float(page.text_content("#generate .summary b")) == pytest.approx(expected, abs=0.015)


def test_each_token_of_a_flag_or_a_family_can_be_reached(page, tiny):
    submit(page, tiny, "score", text="a 🇫🇷🇩🇪 👨\u200d👩\u200d👧 👍🏽 e\u0301 b\u200bc")
    for token in page.locator("#score .token").all():
        assert token.bounding_box()["width"] > 5, ascii(token.text_content())
        token.hover()
        expect(token).to_have_attribute("aria-describedby", "alternatives")


def test_a_cut_character_has_its_own_sign_and_generate_says_how_it_rounds(page, smol):
    submit(page, smol, "generate", prompt="😀" * 8, temperature="0", length="4")
    expect(page.locator("#generate .token")).to_have_text(["😀", "⋯"])
    expect(page.locator("#ending")).to_contain_text("⋯ is the start of a character")
    expect(page.locator("#rounding")).to_be_visible()


def test_one_token_is_singular_and_a_reload_keeps_the_text(page, tiny):
    submit(page, tiny, "score", text="Hi there")
    expect(page.locator("#score .summary")).to_contain_text("· 1 token scored")
    submit(page, tiny, "rank", choices="a\nb")
    page.reload()
    expect(page.locator("#choices")).to_be_visible()
    assert (page.input_value("#text"), page.input_value("#choices")) == ("Hi there", "a\nb")


def test_scores_that_arrive_late_colour_their_text_and_a_null_is_marked(page, tiny):
    answer_with(
        page,
        {"text": "é", "logprobs": None},
        {"text": " b", "logprobs": None},
        {"text": "", "logprobs": arrays(("", None, 0), ("bytes:\\xa9", -0.1, 0))},
        {"text": "", "logprobs": arrays((" b", -2, 1))},
        {"text": "!", "logprobs": arrays(("!", -1, 3))},
    )
    submit(page, tiny, "generate")
    assert page.locator("#generate .token").all_text_contents() == ["é", " b", "!"]
    assert page.locator("#generate .unscored").all_text_contents() == ["é"]
    expect(page.locator("#generate .summary")).to_contain_text("3 tokens scored · 1 without")


def test_a_broken_stream_keeps_its_text(page, tiny):
    answer_with(page, {"text": " so far", "logprobs": arrays((" so far", -1, 0))}, ending="")
    submit(page, tiny, "generate")
    expect(page.locator("#generate .error")).to_contain_text("broke")
    expect(page.locator("#generate .token")).to_be_visible()


def test_ranking_on_a_phone_breaks_no_word(page, tiny):
    page.set_viewport_size(PHONE)
    submit(page, tiny, "rank", choices="photosynthesising\ncarbon dioxide")
    lines = """cell => { const range = new Range(); range.selectNode(cell.lastChild);
                         return range.getClientRects().length; }"""
    assert [cell.evaluate(lines) for cell in page.locator("#rank td:first-child").all()] == [1, 1]
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_alternatives_open_by_touch_and_scroll_with_their_token(page, tiny):
    page.set_viewport_size(PHONE)
    submit(page, tiny, "score", text="a b" + "\nline" * 60)
    expect(page.locator("#legend")).to_contain_text("Tap")
    token, alternatives = page.locator("#score .token >> nth=1"), page.locator("#alternatives")

    def distance():
        return alternatives.bounding_box()["y"] - token.bounding_box()["y"]

    page.evaluate("scrollTo(0, 300)")
    tap(token)
    expect(alternatives.locator("tr.actual")).to_contain_text("·b")
    before = distance()
    page.evaluate("scrollBy(0, 50)")
    servers.wait_until(lambda: distance() == pytest.approx(before, abs=1), 10)
    page.evaluate("scrollBy(0, 600)")
    expect(alternatives).to_be_hidden()
    tap(token)
    expect(alternatives).to_be_visible()
    tap(page.locator("#score .summary"))
    expect(alternatives).to_be_hidden()


def test_scrolling_under_a_resting_pointer_keeps_the_focused_tokens_alternatives(page, tiny):
    submit(page, tiny, "score", text="a" + "\nline" * 60 + " end")
    page.hover("#score .token >> nth=2")
    page.focus("#score .token >> nth=0")
    page.keyboard.press("End")
    page.wait_for_timeout(400)  # Chromium sends its mouse events some time after a scroll
    expect(page.locator("#alternatives tr.actual")).to_contain_text("·end")
    assert page.evaluate(ALTERNATIVES_FIT)


def test_errors_use_the_pages_words_and_are_cleared_by_the_next_success(page, tiny):
    submit(page, tiny, "rank", choices=" \n ")
    expect(page.locator("#rank .error")).to_have_text("Write at least one choice.")
    expect(page.locator("#rank table")).to_be_hidden()
    submit(page, tiny, "score", text="a " * 3000)
    expect(page.locator("#score .error")).to_have_text(
        "This is too long: it needs 3001 tokens, and the context holds 2048."
    )
    submit(page, tiny, "generate", temperature="0.75", length="1")
    expect(page.locator("#generate .token")).to_have_count(1)
    assert not any(page.locator(".error").all_text_contents())


def test_rank_takes_a_picture(page, tmp_path):
    model, projector = vision.write(tmp_path, "gemma")
    (picture := vision.drawn("red")).save(tmp_path / "red.png")
    with servers.pair(model, "--mmproj", projector, scorer_engine="server") as proxy:
        page.goto(f"{proxy.url}/scoreproxy/#/rank")
        page.set_input_files("#picture", tmp_path / "red.png")
        submit(page, proxy, "rank", question="what is it", choices="a")
        chat = [vision.user(vision.part(picture), "what is it")]
        (seen,) = proxy.ask("/scoreproxy/labels", prompts=[chat], labels=[" a"])["results"]
        logprob = page.locator("#rank tbody td >> nth=-1")
        expect(logprob).to_have_text(f"{seen['logprobs'][0]:.3f}")
        expect(page.locator("#seen")).to_be_visible()
        page.click("#no-picture")
        submit(page, proxy, "rank")
        expect(logprob).to_have_text(f"{proxy.score('what is it', [' a'])[0]['logprob']:.3f}")
        expect(page.locator("#seen")).to_be_hidden()
