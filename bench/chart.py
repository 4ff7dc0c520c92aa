"""Draws a result of `score.py --json` as the README's chart: `python chart.py RESULT.json CHART.svg`."""

import json
import sys
from pathlib import Path

BARS = [
    ("cuda", "CUDA provider, default", "#c4c9d1"),
    ("cuda-tuned", "CUDA provider, tuned", "#7d8794"),
    ("mlx", "this provider", "#1a7f5a"),
]
LEFT, WIDTH, BAR, TOP = 185, 470, 11, 56


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{words}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR - 1}" fill="{colour}"/>'


def main(source: Path, target: Path) -> None:
    rows = json.loads(source.read_text())
    parts = [
        text(10, 20, "Milliseconds for one run on an H100, copies included. Each row has its own scale.")
    ]
    for i, (_, label, colour) in enumerate(BARS):
        parts += [box(LEFT + 170 * i, 31, BAR, colour), text(LEFT + 170 * i + 16, 40, label)]
    for place, (name, row) in enumerate(rows.items()):
        top, longest = TOP + 4 * BAR * place, max(result["ms"] for result in row.values())
        parts.append(text(LEFT - 8, top + 2 * BAR - 2, name, "end"))
        for i, (runner, _, colour) in enumerate(BARS):
            ms, y = row[runner]["ms"], top + i * BAR
            parts += [
                box(LEFT, y, WIDTH * ms / longest, colour),
                text(LEFT + WIDTH * ms / longest + 4, y + BAR - 2, f"{ms:.2f}", size=10),
            ]
    size = f'width="{LEFT + WIDTH + 50}" height="{TOP + 4 * BAR * len(rows)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" fill="#1f2328">'
    target.write_text("\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
