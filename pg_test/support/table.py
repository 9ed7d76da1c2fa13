"""Aligned columns for the terminal."""

from collections.abc import Iterable, Sequence


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], alignments: str) -> None:
    """`alignments` has a < or a > for each column."""
    body = list(rows)
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    for row in (header, ["-" * width for width in widths], *body):
        cells = (f"{cell:{align}{width}}" for cell, align, width in zip(row, alignments, widths, strict=True))
        print(f"   {'  '.join(cells)}".rstrip())
