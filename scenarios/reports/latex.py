"""A table as LaTeX, in which users' names stay text."""

import re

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


def latex_table(table: Table, caption: str, alignment: str) -> str:
    """`alignment` has an l or an r for each column. The table's notes stand below it."""

    def line(cells: list[str]) -> str:
        return " & ".join(map(_latex, cells)) + r" \\"

    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}.",
            r"\begin{table}",
            rf"\caption{{{_latex(caption)}}}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
            r"\end{tabular}}",
            *(rf"\par{{\footnotesize {_latex(note)}\par}}" for note in table.notes),
            "\\end{table}\n",
        ]
    )


def _latex(text: str) -> str:
    spaced = visible(re.sub(r"[\s\x00-\x1f\x7f]+", " ", text))
    return "".join(_LATEX.get(character, character) for character in spaced)
