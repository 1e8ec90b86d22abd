"""A report's tables and text as LaTeX, in which users' names stay text."""

import re
from collections.abc import Sequence

_ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # At the start of a row, these would be read as an option of the line break before it.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "\N{INFINITY}": r"$\infty$",
}


def literal(text: str) -> str:
    escaped = " ".join(text.split()).translate(str.maketrans(_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # two would join into a dash


def tabular(header: Sequence[str], rows: Sequence[Sequence[str]], words: int) -> str:
    """The first `words` columns and the last are set flush left, and the others flush right."""
    first, *rest = (" & ".join(map(literal, row)) + r" \\" for row in (header, *rows))
    columns = "l" * words + "r" * (len(header) - words - 1) + "l"
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    return "\n".join([*lines, first, r"\midrule", *rest, r"\bottomrule", r"\end{tabular}", ""])
