"""Writes the saved results into the manual: the tables of docs/benchmarks.md, and the chart of the README."""

import json
import re
from typing import Any

from pg_test.bench import Row
from pg_test.support.paths import ROOT

RESULTS, PAGE, CHART = (ROOT / "docs" / name for name in ("benchmarks.json", "benchmarks.md", "before-after.svg"))
STAGES = {"before": "Before", "by default": "By default", "with compress_backfill": "compress_backfill"}
COLOURS = {"state tables": "#2b6cb0", "quarantine": "#8a94a0"}


def cells(row: Row) -> list[str]:
    def figure(value: float | None, unit: str = "") -> str:
        return "" if value is None else f"{value:{',.0f' if abs(value) >= 100 else '.3g'}} {unit}".rstrip()

    figures = [figure(row.ours, row.unit), figure(row.peer, row.unit), figure(row.ratio)]
    verdict = {True: ": met", False: ": MISSED", None: ""}[row.met]
    return [row.measure, *figures, f"{row.target or ''}{verdict}"]


def table(result: dict[str, Any]) -> str:
    header = [["Measure", "Ours", "Against", "Ratio", "Target"], ["---", "--:", "--:", "--:", "---"]]
    with_target = [cells(Row(**row)) for row in result["rows"] if row["target"]]
    return "\n".join(f"| {' | '.join(line)} |" for line in header + with_target)


def chart(rows: list[dict[str, Any]]) -> str:
    sizes = {row["measure"]: row["ours"] for row in rows}
    left, scale = 140, 460 / sum(sizes[f"before: {part}"] for part in COLOURS)
    shapes = ['<rect width="680" height="176" fill="#fff"/>']
    for line, (stage, label) in enumerate(STAGES.items()):
        x, y = float(left), 16 + 40 * line
        shapes.append(f'<text x="{left - 10}" y="{y + 19}" text-anchor="end">{label}</text>')
        for part, colour in COLOURS.items():
            width = scale * sizes[f"{stage}: {part}"]
            shapes.append(f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="28" fill="{colour}"/>')
            x += width
        shapes.append(f'<text x="{x + 8:.1f}" y="{y + 19}">{(x - left) / scale:,.0f} MB</text>')
    for x, (part, colour) in zip((left, left + 130), COLOURS.items(), strict=True):
        shapes.append(f'<rect x="{x}" y="146" width="12" height="12" fill="{colour}"/>')
        shapes.append(f'<text x="{x + 18}" y="157">{part}</text>')
    style = 'font-family="sans-serif" font-size="14" fill="#1a202c"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="176" {style}>', *shapes, "</svg>\n"]
    )


def publish() -> None:
    results = json.loads(RESULTS.read_text())

    def fill(found: re.Match[str]) -> str:
        case = found[1]
        return f"<!-- {case} -->\n{table(results[case])}\n<!-- end -->" if case in results else found[0]

    PAGE.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, PAGE.read_text(), flags=re.DOTALL))
    if "sizes" in results:
        CHART.write_text(chart(results["sizes"]["rows"]))
