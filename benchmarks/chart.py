"""Curves of Dice against minutes, as SVG."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np

Curve = list[tuple[float, float]]

COLOURS = ("#0072b2", "#d55e00", "#666666", "#56b4e9")
LEFT = 50
RIGHT = 620
TOP = 30
BOTTOM = 340
DICE_TICKS = (0, 50, 70, 80, 85, 88, 90, 92)


def render_chart(curves: Mapping[str, Curve], minutes: float) -> str:
    """Plot 100 − Dice on a logarithmic axis, which separates the curves near their ends."""

    def compute_x(minute: float) -> int:
        return round(np.interp(minute, (0, 1.02 * minutes), (LEFT, RIGHT)))

    def compute_y(dice: float) -> int:
        return round(np.interp(np.log(100 - dice), np.log((7, 100)), (TOP, BOTTOM)))

    def render_text(x: int, y: int, content: object, anchor: str = "middle", colour: str = "black") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{content}</text>'

    elements = [
        '<rect width="640" height="385" fill="white"/>',
        render_text(LEFT, 18, "mean Dice on validation, %", "start"),
    ]
    for dice in DICE_TICKS:
        elements += [
            f'<path d="M{LEFT} {compute_y(dice)}H{RIGHT}" stroke="#ddd"/>',
            render_text(LEFT - 6, compute_y(dice) + 4, dice, "end"),
        ]
    elements += [render_text(compute_x(minute), BOTTOM + 18, f"{minute:g}") for minute in np.linspace(0, minutes, 7)]
    elements.append(render_text((LEFT + RIGHT) // 2, BOTTOM + 38, "minutes of training"))
    for index, ((title, curve), colour) in enumerate(zip(curves.items(), cycle(COLOURS))):
        points = [(compute_x(minute), compute_y(dice)) for minute, dice in curve]
        line = " ".join(f"{x},{y}" for x, y in points)
        elements.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        elements += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in points]
        elements.append(render_text(RIGHT, BOTTOM - 180 + 18 * index, f"{title}: {curve[-1][1]:.1f}", "end", colour))
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 385" font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *elements, "</svg>\n"])
