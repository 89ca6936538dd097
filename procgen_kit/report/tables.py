"""A table of results, for the page, for a spreadsheet and for a paper."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_LATEX |= {char: "\\" + char for char in "&%$#_{}"}


@dataclass
class Number:
    value: float | None
    digits: int = 0
    interval: Sequence[float] | None = None
    note: str = ""

    def __str__(self) -> str:
        return "-" if self.value is None else f"{self.value:,.{self.digits}f}"

    @property
    def bounds(self) -> str:
        return " to ".join(f"{bound:.{self.digits}f}" for bound in self.interval or ())


@dataclass
class Table:
    name: str  # of its files, and of its element in the page
    header: list[str]
    rows: list[list[str | Number]]

    def csv(self) -> str:
        """An interval gets two columns of its own."""
        spans = [
            any(isinstance(cell, Number) and cell.interval for cell in column)
            for column in zip(*self.rows, strict=True)
        ]

        def cells(cell: str | Number, spanned: bool) -> list[object]:
            number = cell if isinstance(cell, Number) else Number(None)
            return [
                cell if isinstance(cell, str) else cell.value,
                *((number.interval or (None, None)) if spanned else []),
            ]

        header = [
            name + end
            for name, span in zip(self.header, spans, strict=True)
            for end in ("", " low", " high")[: 1 + 2 * span]
        ]
        return as_csv(
            [
                header,
                *([v for pair in zip(row, spans, strict=True) for v in cells(*pair)] for row in self.rows),
            ]
        )

    def latex(self) -> str:
        """A `tabular` that needs no package."""

        def line(cells: Sequence[str | Number]) -> str:
            return " & ".join(map(_latex, cells)) + " \\\\\n"

        columns = "".join("r" if isinstance(cell, Number) else "l" for cell in self.rows[0])
        body = f"\\hline\n{line(self.header)}\\hline\n{''.join(map(line, self.rows))}\\hline\n"
        return f"\\begin{{tabular}}{{{columns}}}\n{body}\\end{{tabular}}\n"


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """For a spreadsheet: with a byte-order mark, and an apostrophe before text that looks like a formula."""
    text = io.StringIO()
    for row in rows:
        csv.writer(text).writerow(
            f"'{cell}"
            if isinstance(cell, str) and re.match(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]", cell)
            else cell
            for cell in row
        )
    return "\ufeff" + text.getvalue()


def _latex(cell: str | Number) -> str:
    if isinstance(cell, str):
        return "".join(_LATEX.get(char, char) for char in " ".join(cell.split()))
    if cell.value is None:
        return "--"
    bounds = ", ".join(f"{bound:.{cell.digits}f}" for bound in cell.interval or ())
    return "$" + str(cell).replace(",", "{,}") + (f"\\ [{bounds}]" if bounds else "") + "$"
