"""A table of results, for the page, for a spreadsheet and for a paper."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}
_LATEX |= {char: "\\" + char for char in "&%$#_{}"}


@dataclass
class Number:
    value: float | None
    digits: int = 0
    interval: Sequence[float] | None = None
    note: str = ""
    deviation: float | None = None
    seeds: int | None = None

    @classmethod
    def over_seeds(cls, values: Sequence[float]) -> "Number":
        if not values:
            return cls(None)
        return cls(fmean(values), 2, deviation=stdev(values) if len(values) > 1 else None, seeds=len(values))

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:,.{self.digits}f}"
        return "-" if self.value is None else f"{self.value:,.{self.digits}f}{spread}"

    @property
    def columns(self) -> dict[str, float | None]:
        """What it adds to a spreadsheet beside its value, by the ending of each column's name."""
        bounds = dict(zip((" low", " high"), self.interval or (), strict=False))
        return {**bounds, **({" deviation": self.deviation, " seeds": self.seeds} if self.seeds else {})}

    @property
    def bounds(self) -> str:
        return " to ".join(f"{bound:.{self.digits}f}" for bound in self.interval or ())


@dataclass
class Table:
    name: str  # of its files, and of its element in the page
    header: list[str]
    rows: list[list[str | Number]]
    warning: str = ""  # it goes wherever the table goes

    def csv(self) -> str:
        columns: list[list[object]] = []
        for name, cells in zip(self.header, zip(*self.rows, strict=True), strict=True):
            columns.append([name, *(cell if isinstance(cell, str) else cell.value for cell in cells)])
            extras: list[dict[str, float | None]] = [
                {} if isinstance(cell, str) else cell.columns for cell in cells
            ]
            endings = dict.fromkeys(ending for each in extras for ending in each)
            columns += [[name + ending, *(each.get(ending) for each in extras)] for ending in endings]
        columns += [["Warning", *[self.warning] * len(self.rows)]] if self.warning else []
        return as_csv(zip(*columns, strict=True))

    def latex(self) -> str:
        """A `tabular` that needs no package."""

        def line(cells: Sequence[str | Number]) -> str:
            return " & ".join(map(_latex, cells)) + " \\\\\n"

        columns = "".join("r" if isinstance(cell, Number) else "l" for cell in self.rows[0])
        body = f"\\hline\n{line(self.header)}\\hline\n{''.join(map(line, self.rows))}\\hline\n"
        if self.warning:
            body += f"\\multicolumn{{{len(columns)}}}{{p{{0.7\\linewidth}}}}"
            body += f"{{\\footnotesize {_latex(self.warning)}}} \\\\\n"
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
    return (
        "$" + str(cell).replace(",", "{,}").replace("±", "\\pm") + (f"\\ [{bounds}]" if bounds else "") + "$"
    )
