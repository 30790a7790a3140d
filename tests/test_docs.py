"""Every relative link in the manual leads to a file, and every anchor to a heading."""

import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`[^`\n]*`")
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)]*)\)")


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them: no punctuation, hyphens for spaces, and a number after a repeated heading."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def broken_links(page):
    for link in RELATIVE_LINK.findall(CODE_SPAN.sub("", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_relative_link_resolves(page):
    assert list(broken_links(page)) == []


def test_missing_files_and_headings_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# 1. `serve`'s flags\n## Keys\n## Keys\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#1-serves-flags", "other.md#keys-1", "#title", "https://example.com/a#b"]
    bad = ["absent.md", "other.md#comment", "other.md#keys-2", "other.md#title", "#keys"]
    page = tmp_path / "page.md"
    page.write_text("# Title\n`[code](none)`\n" + " ".join(f"[`a`\nlink]({link})" for link in good + bad))
    assert list(broken_links(page)) == bad
