"""The kernel benchmark's ratios as an SVG bar chart."""

import math
from html import escape

LEFT, TOP, PLOT_WIDTH, ROW_HEIGHT, WIDTH = 140, 58, 430, 22, 720


def _text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(rows, subtitle):
    rows = sorted(rows, key=lambda row: -row["ratio"])
    end = math.ceil(max(1, rows[0]["ratio"]))
    scale, bottom = PLOT_WIDTH / end, TOP + ROW_HEIGHT * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(
            12,
            24,
            "The fastest peer's time divided by that of a whole call from Python",
            'font-size="16"',
        ),
        _text(12, 43, subtitle, 'fill="#666"'),
    ]
    for tick in range(1, end + 1, math.ceil(end / 12)):
        x, colour = LEFT + tick * scale, "#222" if tick == 1 else "#e4e4e4"
        parts.append(f'<path d="M{x:.0f} {TOP - 4}V{bottom + 2}" stroke="{colour}"/>')
        parts.append(_text(x, bottom + 18, str(tick), 'text-anchor="middle"'))
    for index, row in enumerate(rows):
        y, length = TOP + index * ROW_HEIGHT, row["ratio"] * scale
        colour = "#2b6cb0" if row["ratio"] >= 1 else "#c05621"
        parts += [
            _text(LEFT - 8, y + 13, row["name"], 'text-anchor="end"'),
            f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="17" fill="{colour}"/>',
            _text(
                LEFT + max(length, scale) + 6, y + 13, f"{row['ratio']:.2f} {row['fastest_peer']}"
            ),
        ]
    return "\n".join([*parts, "</svg>\n"])
