"""Relative links in the README and the docs lead to a file, and to a heading in it."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]


@cache
def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    children = (child for token in parse(page) for child in token.children or ())
    return [link for child in children if (link := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """As GitHub makes them: without punctuation, and numbered when a heading is repeated."""
    seen = Counter()
    for opening, heading in pairwise(parse(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def resolves(page, link):
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return True
    target = (page.parent / unquote(url.path)).resolve() if url.path else page
    if target.is_file() and target.suffix == ".md" and url.fragment:
        return unquote(url.fragment) in anchors(target)
    return target.exists()


def broken_links(*pages):
    return [f"{p.name}: {link}" for p in pages for link in links(p) if not resolves(p, link)]


def test_every_relative_link_and_anchor_resolves():
    assert broken_links(ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "b.md").write_text("# What `up` sets, and why\n# Twice\n# Twice\n```\n# Code\n```")
    (tmp_path / "a.md").write_text(
        "# Top\n[a](#top) [b](b.md#what-up-sets-and-why) [c](b.md#twice-1) `[d](in-code.md)`\n"
        "[e](https://example.com/x.md) [f](#gone) [g](b.md#code) ![h](gone.png)\n\n"
        "| page |\n|---|\n| [i](gone.md) |\n"
    )
    broken = ["#gone", "b.md#code", "gone.png", "gone.md"]
    assert broken_links(tmp_path / "a.md") == [f"a.md: {link}" for link in broken]
