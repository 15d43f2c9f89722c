"""Draws the first table of docs/benchmarks.md. After editing that: python -m benchmarks.chart"""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
PICTURE = DOCS / "images/benchmarks.svg"

WIDTH, LABELS, ROW, TOP = 900, 470, 26, 44
COLOURS = {"faster": "#2f6fb3", "less memory": "#2e8b57"}


def gains() -> list[tuple[str, float, str]]:
    """From rows such as `| GELU | eager | 5.1x faster |`."""
    pattern = re.compile(r"^\| (.+?) \| (.+?) \| ([\d.]+)x (faster|less memory) \|$", re.MULTILINE)
    rows = pattern.findall((DOCS / "benchmarks.md").read_text("utf-8").replace("`", ""))
    return [(f"{work}, beside {peer}", float(gain), kind) for work, peer, gain, kind in rows]


def drawing() -> str:
    rows = gains()
    doublings = math.ceil(math.log2(max(gain for _, gain, _ in rows)))
    step, bottom = (WIDTH - LABELS - 110) / doublings, TOP + ROW * len(rows)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for i in range(doublings + 1):
        x = LABELS + round(i * step)
        parts.append(f'<path d="M{x} {TOP - 8}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{TOP - 16}" text-anchor="middle">{2**i}x</text>')
    for i, (label, gain, kind) in enumerate(rows):
        y, length = TOP + ROW * i, round(step * math.log2(gain))
        parts += [
            f'<text x="{LABELS - 10}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{length}" height="18" fill="{COLOURS[kind]}"/>',
            f'<text x="{LABELS + length + 6}" y="{y + 14}">{gain:g}x {kind}</text>',
        ]
    size = f'width="{WIDTH}" height="{bottom + 10}" viewBox="0 0 {WIDTH} {bottom + 10}"'
    font = 'font-family="sans-serif" font-size="12" fill="#222"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"]
    )


if __name__ == "__main__":
    PICTURE.write_text(drawing(), "utf-8")
