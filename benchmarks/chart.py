#!/usr/bin/env python3
"""Draw docs/performance.svg from the first table of docs/performance.md."""

from pathlib import Path
from xml.sax.saxutils import escape

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
# In pixels.
LEFT = 270
TOP = 44
ROW = 34
UNIT = 80  # the length of a ratio of 1

SERIES = {"decode": (3, "#1f6feb"), "prefill": (6, "#d29922")}  # the column with each one's ratio, and its colour


def first_table() -> list[list[str]]:
    table = next(part for part in PAGE.read_text().split("\n\n") if part.startswith("|"))
    return [[cell.strip(" *") for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.0f}" height="12" fill="{colour}"/>'


def main() -> None:
    rows = first_table()
    shapes = []
    longest = 0.0
    height = TOP + ROW * len(rows)
    for place, (name, (column, colour)) in enumerate(SERIES.items()):
        shapes += bar(10 + 80 * place, 12, 12, colour), text(26 + 80 * place, 22, name)
        for index, row in enumerate(rows):
            ratio = float(row[column].split()[0].strip("*"))
            y = TOP + ROW * index + 13 * place
            shapes += bar(LEFT, y, UNIT * ratio, colour), text(LEFT + UNIT * max(ratio, 1) + 4, y + 10, f"{ratio:.2f}x")
            longest = max(longest, UNIT * ratio)
    shapes += (text(LEFT - 8, TOP + ROW * index + 17, row[0], "end") for index, row in enumerate(rows))
    shapes += f'<path d="M{LEFT + UNIT} 28V{height}" stroke="#000"/>', text(LEFT + UNIT, 22, "llama.cpp", "middle")
    size = f'width="{LEFT + longest + 50:.0f}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    lines = [opening, f'<rect {size} fill="#fff"/>', *shapes, "</svg>", ""]
    PAGE.with_suffix(".svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
