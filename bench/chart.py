"""Draws the benchmarks' results as charts side by side."""

from html import escape

ROW, LABELS, PANEL, LONGEST = 26, 130, 240, 180
BLUE, GREY = "#2f6fbd", "#aab2bd"


def draw(columns: dict[str, int], results: dict[str, list[float]]) -> str:
    """`columns` has each chart's title and the decimals of its figures."""
    height = ROW * (len(results) + 1) + 10
    shapes = []
    for panel, (title, digits) in enumerate(columns.items()):
        left, most = LABELS + panel * PANEL, max(figures[panel] for figures in results.values())
        shapes.append(f'<text x="{left}" y="18" font-weight="bold">{title}</text>')
        for row, (name, figures) in enumerate(results.items(), start=1):
            top, length = row * ROW + 2, round(LONGEST * figures[panel] / most)
            colour = BLUE if name.startswith("shardline") else GREY
            shapes.append(f'<rect x="{left}" y="{top}" width="{length}" height="{ROW - 6}" fill="{colour}"/>')
            shapes.append(f'<text x="{left + length + 6}" y="{top + 15}">{figures[panel]:.{digits}f}</text>')
            if panel == 0:
                shapes.append(f'<text x="{left - 8}" y="{top + 15}" text-anchor="end">{escape(name)}</text>')
    return picture(LABELS + len(columns) * PANEL, height, shapes)


def draw_curves(panels: dict[str, dict[str, list[dict[int, float]]]]) -> str:
    """Each chart has a baseline and then its rival, with a curve of losses by step for each seed."""
    width, top, bottom = 260, 34, 214
    shapes = []
    for panel, (title, settings) in enumerate(panels.items()):
        left = 44 + panel * (width + 64)
        steps, losses = zip(
            *(point for runs in settings.values() for run in runs for point in run.items()), strict=True
        )
        last, low, high = max(steps), min(losses), max(losses)
        scale = (bottom - top) / (high - low)
        shapes += [
            f'<text x="{left}" y="18" font-weight="bold">{escape(title)}</text>',
            f'<path d="M{left} {top}V{bottom}h{width}" fill="none" stroke="#666"/>',
            *(
                f'<text x="{left - 5}" y="{y + 4}" text-anchor="end">{loss:.2f}</text>'
                for y, loss in ((top, high), (bottom, low))
            ),
            f'<text x="{left + width}" y="{bottom + 16}" text-anchor="end">step {last}</text>',
        ]
        for row, (name, runs) in enumerate(settings.items()):
            colour, thickness = ((GREY, 4), (BLUE, 1.2))[row]
            shapes.append(
                f'<text x="{left + width}" y="{top + 12 + 16 * row}" text-anchor="end" '
                f'fill="{colour}">{name}</text>'
            )
            for run in runs:
                points = " ".join(
                    f"{left + width * at / last:.1f},{bottom - scale * (loss - low):.1f}"
                    for at, loss in run.items()
                )
                shapes.append(
                    f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{thickness}"/>'
                )
    return picture(len(panels) * (width + 64), bottom + 26, shapes)


def picture(width: int, height: int, shapes: list[str]) -> str:
    size = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13"'
    ground = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', ground, *shapes, "</svg>\n"])
