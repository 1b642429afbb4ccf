"""The manual's links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))


def read_prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def list_links(page):
    """The file and the anchor of each relative link or image."""
    targets = re.findall(r"\]\(([^)\s]+)\)", read_prose(page))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / path if path else page).resolve(), anchor) for path, _, anchor in parts]


def list_anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)$", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    broken = [
        (path.name, anchor)
        for path, anchor in list_links(page)
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES} <= {path for path, _ in list_links(README)}
