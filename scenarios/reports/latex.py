"""A table as LaTeX, in which users' names stay text."""

import re
from collections.abc import Mapping, Sequence

from ..views.formats import visible
from ..views.table import Table

_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_SYMBOLS = {
    **dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True)),
    **{"ϵ": "epsilon", "±": "pm", "≤": "leq", "≥": "geq", "≈": "approx", "∞": "infty"},
}
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    '"': r"\texttt{\char34}",
    # pdfLaTeX stops at these unless they are spelled as mathematics.
    **{character: f"$\\{name}$" for character, name in _SYMBOLS.items()},
}


def latex_table(
    table: Table,
    caption: str,
    alignment: str,
    marks: Mapping[tuple[int, int], Sequence[int]] | None = None,
    footnotes: Sequence[str] = (),
) -> str:
    """It needs booktabs and graphicx, and is shrunk only if it is wider than the line.

    Args:
        alignment: An l or an r for each column.
        marks: By row and column, the numbers of a cell's footnotes, counted from 1.
        footnotes: They stand below the table, before its notes.
    """

    def raised(numbers: Sequence[int]) -> str:
        return rf"\textsuperscript{{{','.join(map(str, numbers))}}}" if numbers else ""

    def line(row: int, cells: list[str]) -> str:
        own = [_latex(c) + raised((marks or {}).get((row, at), ())) for at, c in enumerate(cells)]
        # After a line's end, a star would be read as part of that command.
        return "{}" * own[0].startswith("*") + " & ".join(own) + r" \\"

    notes = [raised([number]) + _latex(text) for number, text in enumerate(footnotes, 1)]
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            rf"\caption{{{_latex(caption)}}}",
            r"\smallskip\footnotesize\setlength{\tabcolsep}{4pt}",
            r"\centerline{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", line(-1, table.header), r"\midrule"),
            *(line(row, cells) for row, cells in enumerate(table.rows)),
            *(r"\bottomrule", r"\end{tabular}}}", r"\smallskip\scriptsize"),
            *(rf"\noindent {note}\par" for note in (*notes, *map(_latex, table.notes))),
            "\\end{table}\n",
        ]
    )


def _latex(text: str) -> str:
    spaced = visible(re.sub(r"[\s\x00-\x1f\x7f]+", " ", text))
    return "".join(_LATEX.get(character, character) for character in spaced)
