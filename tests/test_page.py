"""The page, in headless Chromium."""

import json
import math
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import models, oracle, servers

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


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
    assert page.title() == "scoreproxy" and not page.locator("main img, main script").count()

    for key in ("Tab", "Tab", "End"):
        page.keyboard.press(key)
    expect(page.locator("#alternatives tr.actual")).to_contain_text(f"{scores[-1]:.2f}")
    page.hover("#score .token >> nth=1")
    expect(page.locator("#alternatives table")).to_have_count(3)
    expect(page.locator("#model")).to_have_text("tiny.gguf")
    assert all(url.startswith(tiny.url) for url in fetched)


def test_ranking(page, smol):
    page.goto(f"{smol.url}/scoreproxy/")
    page.focus("#tab-score")
    page.keyboard.press("ArrowRight")
    page.fill("#question", "The capital of France is")
    page.fill("#choices", "Rome\nParis\n\n<b>fish</b>")
    page.get_by_role("button", name="Rank").click()
    expect(page.locator("#rank td:first-child")).to_have_text(["Paris", "Rome", "<b>fish</b>"])


def test_generating(page, smol):
    page.goto(f"{smol.url}/scoreproxy/")
    page.click("#tab-generate")
    for field, value in (("#prompt", "1, 2, 3,"), ("#temperature", "0"), ("#length", "1500")):
        page.fill(field, value)
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#generate .tokens")).to_contain_text("1, 2, 3, 4, 5")
    page.click("#stop")
    smol.upstream.wait_until_idle()
    assert 5 <= page.locator("#generate .token").count() < 1500


def test_a_key_is_asked_for_and_errors_are_shown(page):
    with servers.scorer_alone(models.path("tiny"), api_key="sesame") as proxy:
        page.goto(f"{proxy.url}/scoreproxy/")
        submit(page, proxy, "score")
        expect(page.locator("#score .error")).to_contain_text("key")
        page.fill("#key", "wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#unlock")).to_contain_text("refused")
        page.fill("#key", "sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#unlock")).to_be_hidden()
        assert not any(page.locator(".error").all_text_contents())
        page.get_by_role("button", name="Score").click()
        expect(page.locator("#score .summary")).to_contain_text("Perplexity")
        page.click("#tab-generate")
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#generate .error")).to_contain_text("without an upstream")
        assert "max_tokens" not in page.text_content("#generate .error")

        page.evaluate("sessionStorage.clear()")
        expect(page.locator("#unlock")).to_be_visible()
    submit(page, proxy, "score")
    expect(page.locator("#score .error")).to_contain_text("does not answer")
    page.press("#key", "Enter")
    expect(page.locator("#unlock .error")).to_contain_text("does not answer")


DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 664}
INSIDE = """() => {
    const tip = document.querySelector("#alternatives"), box = tip.getBoundingClientRect();
    const { clientWidth, clientHeight } = document.documentElement;
    return !tip.hidden && box.top >= 0 && box.left >= 0 && tip.scrollHeight <= tip.clientHeight
        && box.bottom <= clientHeight && box.right <= clientWidth;
}"""


def submit(page, server, form, **fields):
    if page.url == "about:blank":
        page.goto(f"{server.url}/scoreproxy/")
    page.click(f"#tab-{form}")
    for name, value in fields.items():
        page.fill(f"#{name}", value)
    page.click(f"#{form} button >> nth=0")
    expect(page.locator(f"#{form}")).to_have_attribute("aria-busy", "false")


def answer_with(page, *choices, ending="data: [DONE]\n\n"):
    """For streams that no healthy server sends."""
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


@pytest.mark.parametrize("window", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_alternatives_lie_inside_the_window(page, tiny, window):
    page.set_viewport_size(window)
    submit(page, tiny, "score", text="日本語のテキスト、鬱。 🦔" + "\nline" * 14 + " 鬱")
    for token in page.locator("#score .token").all():
        token.focus()
        assert page.evaluate(INSIDE), token.text_content()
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
    expect(page.locator("#generate .summary")).to_contain_text("21 tokens scored")
    expected = math.exp(-oracle.scores("smol", oracle.encode("😀" * 15))[-21:].mean())
    assert float(page.text_content("#generate .summary b")) == pytest.approx(expected, abs=0.015)


def test_late_entries_find_their_text_and_a_null_is_not_coloured_as_certain(page, tiny):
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
    lines = """cell => { const range = new Range(); range.selectNodeContents(cell);
                         return range.getClientRects().length; }"""
    assert [cell.evaluate(lines) for cell in page.locator("#rank td:first-child").all()] == [1, 1]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_a_resting_pointer_leaves_the_keyboard_its_alternatives(page, tiny):
    submit(page, tiny, "score", text="a" + "\nline" * 60 + " end")
    page.hover("#score .token >> nth=2")
    page.focus("#score .token >> nth=0")
    page.keyboard.press("End")
    page.wait_for_timeout(400)  # Chromium looks under the pointer some time after a scroll
    expect(page.locator("#alternatives tr.actual")).to_contain_text("·end")
    assert page.evaluate(INSIDE)


def test_errors_are_in_the_pages_words_and_go_with_a_success(page, tiny):
    submit(page, tiny, "rank", choices=" \n ")
    expect(page.locator("#rank .error")).to_have_text("Write at least one choice.")
    expect(page.locator("#rank table")).to_be_hidden()
    submit(page, tiny, "score", text="a " * 3000)
    expect(page.locator("#score .error")).to_have_text(
        "This is too long: it needs 3001 tokens, and the model takes 2048."
    )
    submit(page, tiny, "generate", temperature="0.75", length="1")
    expect(page.locator("#generate .token")).to_have_count(1)
    assert not any(page.locator(".error").all_text_contents())
