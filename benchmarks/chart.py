"""The README's chart: one bar for each ratio, on a logarithmic scale."""

from html import escape
from math import log10

from benchmarks.measure import Row

LABELS, BARS, LINE = 430, 330, 24
HEADLINES = (", UTC", ", Europe/Berlin", "seen before", "import", "1,000 async", "1,000 tasks with")


def chart(rows: list[Row]) -> str:
    rows = [r for r in rows if r.target and any(part in r.work for part in HEADLINES)]
    decades = log10(max(row.ratio for row in rows))
    height = LINE * (len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABELS + BARS + 70}" height="{height}"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{LABELS}" y="18" font-weight="bold">Times as fast (log scale)</text>',
    ]
    for place, row in enumerate(rows):
        y = LINE * (place + 2)
        width = max(0, log10(row.ratio)) / decades * BARS
        label = escape(f"{row.work} vs {next(iter(row.peers))}".replace("`", ""))
        parts += [
            f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{label}</text>',
            f'<rect x="{LABELS}" y="{y - 13}" width="{width:.0f}" height="17" fill="#2f6fde"/>',
            f'<text x="{LABELS + width + 6:.0f}" y="{y}">{row.ratio:.{row.ratio < 100:d}f}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
