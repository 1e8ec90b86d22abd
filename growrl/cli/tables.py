"""Plain tables that no terminal's width cuts short, and that paste into a file as they are."""

from collections.abc import Sequence

from growrl.runs.wording import printable


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 1) -> None:
    """Print the first `left` columns flush left, and the rest flush right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = enumerate(zip(line, widths, strict=True))
        print("  ".join(c.ljust(n) if at < left else c.rjust(n) for at, (c, n) in cells).rstrip())
