"""What stepkit's HTML pages have in common. They have no scripts and load nothing."""

import math
from html import escape

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #dde1e8; --grey: #7b8494; --paper: #fff;
  --blue: #2563c9; --red: #cc3340; --green: #178a63; --amber: #b8790a; --purple: #8250c4; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --faint: #343b48; --grey: #98a1b1;
  --paper: #161a22; --blue: #6ba1f7; --red: #f2717c; --green: #43c59a; --amber: #e6b04a;
  --purple: #b792ee; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 960px; margin: 1.5em auto; padding: 0 1em; }
h1 { font-size: 1.3em; }
svg { width: 100%; font-size: 13px; } text { fill: var(--ink); } .grid { stroke: var(--faint); }
"""


def document(title: str, style: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>stepkit: {escape(title)}</title><style>{_STYLE}{style}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>{body}</body></html>\n"
    )


def in_frame(page: str, height: int) -> str:
    """For a notebook. The frame keeps the page's style from the notebook's own."""
    style = f"width: 100%; height: {height}px; border: 0"
    return f'<div><iframe sandbox title="stepkit" style="{style}" srcdoc="{escape(page)}"></iframe></div>'


def ticks(most: float) -> list[float]:
    decade = 10.0 ** math.floor(math.log10(most / 6))
    step = next(decade * factor for factor in (1, 2, 5, 10) if most / (decade * factor) <= 8)
    return [i * step for i in range(int(most / step) + 1)]


def svg_text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def svg_line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'
