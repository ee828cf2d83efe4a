"""The page, in headless Chromium."""

import math
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import models, servers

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
        page.fill("#key", "wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#unlock")).to_contain_text("refused")
        page.fill("#key", "sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#unlock")).to_be_hidden()
        page.get_by_role("button", name="Score").click()
        expect(page.locator("#score .summary")).to_contain_text("Perplexity")
        page.click("#tab-generate")
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#generate .error")).to_contain_text("without an upstream")
