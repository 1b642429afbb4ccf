"""Draws docs/depths.svg from the sweep in depths.json: `python -m benchmarks.chart`."""

import json
from html import escape
from pathlib import Path

DATA = Path(__file__).with_name("depths.json")
CHART = Path(__file__).parents[1] / "docs/depths.svg"

WIDTH, HEIGHT = 720, 340
LEFT, RIGHT, TOP, BOTTOM = 56, 704, 60, 290
MOST_TOK_S = 50
INK, GRID, PLAIN, SPECULATING = "#1f2328", "#d8dee4", "#8c959f", "#0b62c4"


def draw_chart(sweep: dict) -> str:
    points = sweep["points"]
    slot = (RIGHT - LEFT) / (len(points) + 1)
    shapes = [
        # Its own background keeps it legible on a dark page.
        _draw_box(0, 0, WIDTH, HEIGHT, "#ffffff"),
        _write(LEFT, 24, sweep["title"], anchor="start", size=15),
        _write(LEFT - 8, TOP - 16, "tok/s", anchor="end"),
        _write((LEFT + RIGHT) / 2, HEIGHT - 12, "depth (num_speculative_tokens)"),
    ]
    for tok_s in range(0, MOST_TOK_S + 1, 10):
        y = _find_y(tok_s)
        shapes += [
            _draw_box(LEFT, y, RIGHT - LEFT, 1, GRID),
            _write(LEFT - 8, y + 4, str(tok_s), anchor="end"),
        ]
    baseline = {"depth": "off", "tok_s": points[0]["baseline_tok_s"]}
    for index, point in enumerate([baseline, *points]):
        x, y = LEFT + slot * (index + 0.5), _find_y(point["tok_s"])
        colour = PLAIN if point is baseline else SPECULATING
        shapes += [
            _draw_box(x - slot * 0.35, y, slot * 0.7, BOTTOM - y, colour),
            _write(x, BOTTOM + 18, str(point["depth"])),
            _write(x, y - 5, f"{point['tok_s']:.1f}", size=12),
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" fill="{INK}">\n'
        + "".join(f"{shape}\n" for shape in shapes)
        + "</svg>\n"
    )


def _find_y(tok_s: float) -> float:
    return BOTTOM - (BOTTOM - TOP) * tok_s / MOST_TOK_S


def _draw_box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>'


def _write(x: float, y: float, text: str, anchor: str = "middle", size: int = 13) -> str:
    style = f'text-anchor="{anchor}" font-size="{size}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'


if __name__ == "__main__":
    CHART.write_text(draw_chart(json.loads(DATA.read_text())))
