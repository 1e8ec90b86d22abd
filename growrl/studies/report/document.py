"""A report's blocks as Markdown, and the page made from that. All text is escaped here."""

import base64
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass

from markdown_it import MarkdownIt

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd }
p:not(:has(img)), li { max-width: 52rem }
img { max-width: 100%; height: auto }
p:has(img) + p { color: #555; font-size: .9rem }
table { display: block; overflow-x: auto; border-collapse: collapse; font-size: .9rem }
th, td { padding: .3rem .7rem; text-align: left; border-bottom: 1px solid #e4e4e4 }
th { border-bottom: 2px solid #999; vertical-align: bottom }
td[style] { white-space: nowrap; font-variant-numeric: tabular-nums }
ul { background: #fff6e0; border-left: 4px solid #e69f00; padding: .6rem 1rem .6rem 2rem }
"""


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Cautions:
    items: Sequence[str]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text: int = 1
    """So many of the first columns hold words, as does the last. Those are set flush left."""


@dataclass(frozen=True)
class Picture:
    file: str
    png: bytes
    caption: str


Block = str | Heading | Cautions | Table | Picture


def as_html(title: str, blocks: Sequence[Block]) -> str:
    """One page that needs no other file, and runs no script."""
    body = MarkdownIt("js-default").render(as_markdown(title, blocks, embed=True))
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<title>{html.escape(title)}</title>\n<style>{_STYLE}</style>\n{body}</html>\n"
    )


def as_markdown(title: str, blocks: Sequence[Block], *, embed: bool = False) -> str:
    """With `embed` it holds its pictures, and otherwise it names their files."""
    return "\n\n".join(_markdown(block, embed) for block in [Heading(title, 1), *blocks]) + "\n"


def _markdown(block: Block, embed: bool) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {_literal(text)}"
        case Cautions(items):
            return "\n".join(f"- **Caution:** {_literal(item)}" for item in items)
        case Table(header, rows, words):
            rule = [*["---"] * words, *["---:"] * (len(header) - words - 1), "---"]
            lines = [map(_literal, header), rule, *(map(_literal, row) for row in rows)]
            return "\n".join(f"| {' | '.join(line)} |" for line in lines)
        case Picture(file, png, caption):
            source = f"data:image/png;base64,{base64.b64encode(png).decode()}" if embed else file
            return f"![{file}]({source})\n\n{_literal(caption)}"
    return _literal(block)


def _literal(text: str) -> str:
    """Markdown that shows `text` as it is. A bracket makes a link only before a parenthesis."""
    markup = r"[\\`*<>&|~$#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(:])"
    return re.sub(markup, r"\\\g<0>", " ".join(text.split()))
