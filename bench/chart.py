"""Draws the race of peers.py as bar charts side by side."""

from html import escape

ROW, LABELS, PANEL, LONGEST = 26, 130, 240, 180


def draw(columns: dict[str, int], results: dict[str, list[float]]) -> str:
    """`columns` has each chart's title and the decimals of its figures."""
    height = ROW * (len(results) + 1) + 10
    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    for panel, (title, digits) in enumerate(columns.items()):
        left, most = LABELS + panel * PANEL, max(figures[panel] for figures in results.values())
        shapes.append(f'<text x="{left}" y="18" font-weight="bold">{title}</text>')
        for row, (name, figures) in enumerate(results.items(), start=1):
            top, length = row * ROW + 2, round(LONGEST * figures[panel] / most)
            colour = "#2f6fbd" if name.startswith("shardline") else "#aab2bd"
            shapes.append(f'<rect x="{left}" y="{top}" width="{length}" height="{ROW - 6}" fill="{colour}"/>')
            shapes.append(f'<text x="{left + length + 6}" y="{top + 15}">{figures[panel]:.{digits}f}</text>')
            if panel == 0:
                shapes.append(f'<text x="{left - 8}" y="{top + 15}" text-anchor="end">{escape(name)}</text>')
    size = (
        f'width="{LABELS + len(columns) * PANEL}" height="{height}" font-family="sans-serif" font-size="13"'
    )
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])
