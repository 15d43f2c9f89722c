"""Draws two tables of docs/benchmarks.md. After editing those: python -m benchmarks.chart"""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
PICTURE = DOCS / "images/benchmarks.svg"
FIT_PICTURE = DOCS / "images/fit.svg"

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
    return _picture(WIDTH, bottom + 10, parts)


def _picture(width: int, height: int, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = 'font-family="sans-serif" font-size="12" fill="#222"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"]
    )


def fit_drawing() -> str:
    """Time against memory, from rows such as `| plain |  | 900 MiB | 2.00 s (1.00x) | ...`."""
    table = (DOCS / "benchmarks.md").read_text("utf-8").split("| smollm2 |")[1].split("\n\n")[0]
    found = re.findall(r"^\| (.+?) \|.*?\| (\d+) MiB \| ([\d.]+) s", table, re.MULTILINE)
    rows = [(label, int(size) / 1024, float(seconds)) for label, size, seconds in found]
    left, top, width, height = 60, 20, 620, 240
    gibibytes = math.ceil(max(size for _, size, _ in rows) + 0.5)
    seconds = 5 * math.ceil(max(time for *_, time in rows) / 5 + 0.2)
    bottom, right = top + height, left + width
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for size in range(gibibytes + 1):
        x = left + round(width * size / gibibytes)
        parts.append(f'<path d="M{x} {top}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{size} GiB</text>')
    for time in range(0, seconds + 1, 5):
        y = bottom - round(height * time / seconds)
        parts.append(f'<path d="M{left} {y}H{right}" stroke="#ddd"/>')
        parts.append(f'<text x="{left - 8}" y="{y + 4}" text-anchor="end">{time} s</text>')
    for label, size, time in rows:
        x, y = left + round(width * size / gibibytes), bottom - round(height * time / seconds)
        colour = COLOURS["less memory"] if "fit" in label else "#777"
        parts.append(f'<circle cx="{x}" cy="{y}" r="6" fill="{colour}"/>')
        parts.append(f'<text x="{x + 10}" y="{y + 4}">{escape(label)}</text>')
    caption = (
        "A step of full fine-tuning of SmolLM2-135M: its time, against the memory that it adds"
    )
    parts.append(
        f'<text x="{left + width // 2}" y="{bottom + 40}" text-anchor="middle">{caption}</text>'
    )
    return _picture(right + 40, bottom + 52, parts)


if __name__ == "__main__":
    PICTURE.write_text(drawing(), "utf-8")
    FIT_PICTURE.write_text(fit_drawing(), "utf-8")
