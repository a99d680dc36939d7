"""The manual's links lead to files and headings that exist, and its code is the project's."""

import collections
import re

import pytest

from locations import REPOSITORY

MANUAL = sorted((REPOSITORY / "docs").rglob("*.md"))
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *MANUAL]


def read_prose(page):
    """The page without its fenced code, whose comments would look like headings."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """The anchors that GitHub gives the page's headings. It numbers a repeated heading from 1."""
    counts = collections.Counter(
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        for heading in re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    )
    return {*counts, *(f"{name}-{n}" for name, count in counts.items() for n in range(1, count))}


def list_links(page):
    """Each relative link, as its text, the file that it names, and its anchor."""
    prose = re.sub(r"`[^`\n]*`", "", read_prose(page))
    for link in re.findall(r"\]\(([^)\s]+)\)", prose):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_relative_link_and_anchor_exists(page):
    broken = [
        link
        for link, target, anchor in list_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert not broken


def test_the_readme_lists_every_page_of_the_manual():
    listed = {target for _, target, _ in list_links(REPOSITORY / "README.md")}
    assert MANUAL
    assert [page for page in MANUAL if page not in listed] == []


def test_the_family_that_the_manual_shows_is_a_whole_file_of_under_100_lines():
    page = (REPOSITORY / "docs/extending.md").read_text("utf-8")
    path, code = re.search(r"`(src/\S+)`:\n\n```cpp\n(.*?)```", page, re.DOTALL).groups()
    assert code == (REPOSITORY / path).read_text("utf-8")
    assert code.count("\n") < 100
