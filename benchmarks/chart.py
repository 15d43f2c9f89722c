"""Draws the first table of docs/benchmarks.md. After editing that: python -m benchmarks.chart"""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
PICTURE = DOCS / "images/benchmarks.svg"

WIDTH, LABELS, ROW, TOP = 900, 470, 26, 44
COLOURS = {"faster": "#2f6fb3", "less memory": "#2e8b57"}
LOSSES = dict.fromkeys(("slower", "more memory"), "#b3552f")  # their bars point left


def gains() -> list[tuple[str, float, str]]:
    """From rows such as `| GELU | eager | 5.1x faster |`."""
    kinds = "|".join(COLOURS | LOSSES)
    pattern = re.compile(rf"^\| (.+?) \| (.+?) \| ([\d.]+)x ({kinds}) \|$", re.MULTILINE)
    rows = pattern.findall((DOCS / "benchmarks.md").read_text("utf-8").replace("`", ""))
    return [(f"{work}, beside {peer}", float(gain), kind) for work, peer, gain, kind in rows]


def drawing() -> str:
    rows = gains()
    powers = [math.log2(gain) * (-1 if kind in LOSSES else 1) for _, gain, kind in rows]
    lowest, highest = math.floor(min(0, *powers)), math.ceil(max(1, *powers))
    step, bottom = (WIDTH - LABELS - 110) / (highest - lowest), TOP + ROW * len(rows)
    origin = LABELS - round(lowest * step)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for i in range(lowest, highest + 1):
        x = origin + round(i * step)
        parts.append(f'<path d="M{x} {TOP - 8}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{TOP - 16}" text-anchor="middle">{2**i}x</text>')
    for i, ((label, gain, kind), power) in enumerate(zip(rows, powers, strict=True)):
        y, colour = TOP + ROW * i, (COLOURS | LOSSES)[kind]
        left, right = sorted((origin, origin + round(step * power)))
        parts += [
            f'<text x="{LABELS - 10}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{y}" width="{right - left}" height="18" fill="{colour}"/>',
            f'<text x="{right + 6}" y="{y + 14}">{gain:g}x {kind}</text>',
        ]
    size = f'width="{WIDTH}" height="{bottom + 10}" viewBox="0 0 {WIDTH} {bottom + 10}"'
    font = 'font-family="sans-serif" font-size="12" fill="#222"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"]
    )


if __name__ == "__main__":
    PICTURE.write_text(drawing(), "utf-8")
