"""A report's blocks, and their HTML and Markdown. All text is escaped here and nowhere else."""

import base64
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd }
p, li { max-width: 52rem }
img { max-width: 100%; height: auto }
figure { margin: 1.5rem 0 }
figcaption { color: #555; font-size: .9rem; max-width: 52rem }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: right; border-bottom: 1px solid #e4e4e4 }
th { border-bottom: 2px solid #999; vertical-align: bottom }
td { white-space: nowrap }
.text { text-align: left; white-space: normal }
.cautions { background: #fff6e0; border-left: 4px solid #e69f00; padding: .6rem 1rem .6rem 2rem }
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
    text: Sequence[int] = (0,)
    """The columns that hold words, and are set flush left."""

    def is_text(self, column: int) -> bool:
        return column in self.text or column - len(self.header) in self.text


@dataclass(frozen=True)
class Picture:
    file: str
    png: bytes
    caption: str


Block = str | Heading | Cautions | Table | Picture


def as_html(title: str, blocks: Sequence[Block]) -> str:
    """One page that needs no other file, and runs no script."""
    body = "\n".join(map(_html, [Heading(title, 1), *blocks]))
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<title>{html.escape(title)}</title>\n<style>{_STYLE}</style>\n{body}\n</html>\n"
    )


def as_markdown(title: str, blocks: Sequence[Block]) -> str:
    return "\n\n".join(map(_markdown, [Heading(title, 1), *blocks])) + "\n"


def _html(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"<h{level}>{html.escape(text)}</h{level}>"
        case Cautions(items):
            points = "".join(f"<li>{html.escape(item)}</li>" for item in items)
            return f'<ul class="cautions">{points}</ul>'
        case Table(header, rows):
            lines = [_row(block, "th", header), *(_row(block, "td", row) for row in rows)]
            return '<div class="table"><table>\n{}\n</table></div>'.format("\n".join(lines))
        case Picture(file, png, caption):
            source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
            return (
                f'<figure><img src="{source}" alt="{html.escape(file)}">'
                f"<figcaption>{html.escape(caption)}</figcaption></figure>"
            )
    return f"<p>{html.escape(block)}</p>"


def _row(table: Table, tag: str, cells: Sequence[str]) -> str:
    kinds = [' class="text"' if table.is_text(column) else "" for column in range(len(cells))]
    parts = (f"<{tag}{kinds[n]}>{html.escape(cell)}</{tag}>" for n, cell in enumerate(cells))
    return f"<tr>{''.join(parts)}</tr>"


def _markdown(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {_literal(text)}"
        case Cautions(items):
            return "\n".join(f"- **Caution:** {_literal(item)}" for item in items)
        case Table(header, rows):
            rule = ["---" if block.is_text(n) else "---:" for n in range(len(header))]
            lines = [map(_literal, header), rule, *(map(_literal, row) for row in rows)]
            return "\n".join(f"| {' | '.join(line)} |" for line in lines)
        case Picture(file, _, caption):
            return f"![{file}]({file})\n\n{_literal(caption)}"
    return _literal(block)


def _literal(text: str) -> str:
    """Markdown that shows `text` as it is. A bracket makes a link only before a parenthesis."""
    markup = r"[\\`*<>&|~$#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(:])"
    return re.sub(markup, r"\\\g<0>", " ".join(text.split()))
