"""Whatever points into the manual, from Markdown or from the source, finds its target."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
FOLDERS = ("proxy", "scorer", "bench", "deploy", "scripts", "support")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_exists():
    links = [
        (link, page)
        for page in PAGES
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    ]
    assert links
    assert [f"{page.name}: {link}" for link, page in links if not exists(link, page)] == []


def test_every_page_that_the_source_names_exists():
    files = [ROOT / "config.yaml", *(file for name in FOLDERS for file in (ROOT / name).rglob("*"))]
    mentions = [
        (mention.decode(), file)
        for file in files
        if file.is_file() and "__pycache__" not in file.parts
        for mention in re.findall(rb"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", file.read_bytes())
    ]
    assert mentions
    readme = ROOT / "README.md"
    assert [f"{file}: {name}" for name, file in mentions if not exists(name, readme)] == []
