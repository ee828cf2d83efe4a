"""Runs scoreproxy-compare in the test's process, and holds a text and a chat for it."""

import io
import json
import shutil
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest import mock

from scorer.compare import cli, command
from support.texts import STORY

TEXT = f"{STORY}\n\nΚαλημέρα, 東京, مرحبا\u2028🦔\nThe end."
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Où est 東京?"},
    {"role": "assistant", "content": "In Japan.\u2028🦔"},
    {"role": "user", "content": "And Oslo?"},
    {"role": "assistant", "content": "In Norway."},
]
LINE = json.dumps({"messages": CHAT}, ensure_ascii=False)


def compare(*words):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = command.run(cli.parse(list(map(str, words))))
    return SimpleNamespace(status=status, table=out.getvalue(), progress=err.getvalue())


def by_lm_eval(model, folder, **options):
    """lm-eval's own results, without its slow listing of the installed packages."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    with mock.patch("lm_eval.evaluator.add_env_info"):
        return lm_eval.simple_evaluate(model, task_manager=manager, **options)


@contextmanager
def browser_page(**options):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            **options
        )


_CUT = """() => [...document.querySelectorAll('main *:not(svg *), svg text')].filter(one => {
    const [box, frame] = [one, one.closest('svg, section')].map(e => e.getBoundingClientRect());
    const spills = one.matches('td, th') && one.scrollWidth > one.clientWidth + 1;
    return box.width && (spills || box.left < frame.left - 1 || box.right > frame.right + 1);
}).map(one => one.outerHTML.slice(0, 80))"""


def assert_all_in_view(page):
    """Nothing of a report is cut off or needs scrolling sideways, from a phone to a laptop."""
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    for width in (320, 390, 600, 785, 897, 960, 1024, 1100, 1180, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(_CUT) == [], width
