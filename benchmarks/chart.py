"""Draws the benchmark's speed-ups as a bar chart in SVG."""

import math
from collections.abc import Mapping
from html import escape

_WIDTH, _LEFT, _RIGHT, _TOP = 720, 120, 50, 64
_BAR, _GAP = 15, 12
_COLOURS = ("#c2410c", "#1d4ed8")


def speedup_chart(title: str, speedups: Mapping[str, Mapping[str, float]]) -> str:
    """A group of bars for each model, with one bar for each baseline."""
    baselines = list(dict.fromkeys(baseline for ratios in speedups.values() for baseline in ratios))
    pitch = _BAR * len(baselines) + _GAP
    bottom = _TOP + pitch * len(speedups)
    largest = max(ratio for ratios in speedups.values() for ratio in ratios.values())
    unit = (_WIDTH - _LEFT - _RIGHT) / max(math.ceil(2 * largest) / 2, 1)
    parts = [f'<rect width="{_WIDTH}" height="{bottom + 20}" fill="#fff"/>', _text(12, 22, title, bold=True)]
    for nth, (baseline, colour) in enumerate(zip(baselines, _COLOURS, strict=False)):
        parts += [_bar(_LEFT + 150 * nth, 36, _BAR, colour), _text(_LEFT + 150 * nth + 20, 48, baseline)]
        for row, ratios in enumerate(speedups.values()):
            if baseline in ratios:
                top, length = _TOP + row * pitch + nth * _BAR, ratios[baseline] * unit
                parts.append(_bar(_LEFT, top, length, colour))
                parts.append(_text(_LEFT + length + 4, top + 12, f"{ratios[baseline]:.2f}x"))
    parts += [_text(12, _TOP + (row + 0.5) * pitch - 2, model) for row, model in enumerate(speedups)]
    level = _LEFT + unit
    parts.append(f'<path d="M{level:.0f} {_TOP - 6}V{bottom}" stroke="#111" stroke-dasharray="4 3"/>')
    parts.append(_text(level - 34, bottom + 14, "equal speed"))
    size = f'viewBox="0 0 {_WIDTH} {bottom + 20}" width="{_WIDTH}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *parts, "</svg>", ""])


def _bar(left: float, top: float, length: float, colour: str) -> str:
    return f'<rect x="{left:.0f}" y="{top:.0f}" width="{length:.0f}" height="{_BAR - 1}" fill="{colour}"/>'


def _text(left: float, baseline: float, words: str, *, bold: bool = False) -> str:
    weight = ' font-weight="bold"' * bold
    return f'<text x="{left:.0f}" y="{baseline:.0f}"{weight}>{escape(words)}</text>'
