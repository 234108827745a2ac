"""The manual's pages, and the code in them."""

from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """Fenced or indented, in lists and quotes too."""
    return [
        Block(f"{page.name}:{token.map[0] + 1}", token.info.strip(), token.content)
        for token in _tokens(page)
        if token.type in ("fence", "code_block")
    ]


def inline_code(page):
    return [
        span.content for token in _tokens(page) for span in token.children or () if span.type == "code_inline"
    ]
