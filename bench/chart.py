"""Draws the README's chart from the benchmark's results: python3 bench/chart.py results.json > docs/speed.svg"""

import json
import math
import sys
from xml.sax.saxutils import escape

# row: what the chart calls it, and its peer
SHOWN = {
    "sweep-matmul": ("matrix products, bf16", "cuBLAS"),
    "sweep-linear": ("linear layers, bf16", "cuBLAS"),
    "sweep-attention": ("attention", "PyTorch's fastest"),
    "sweep-arrays": ("whole-array operations", "PyTorch"),
    "fusion-speed": ("programs under gpu.fuse", "torch.compile"),
}
TICKS = [0.5, 0.75, 1, 1.5, 2, 3]
LEFT, WIDTH, TOP, PITCH = 200, 470, 56, 46
BLUE = "#1b6ac9"


def x_of(ratio):
    """A ratio beyond the axis stands at its end."""
    share = math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + WIDTH * min(max(share, 0), 1), 1)


def text(x, y, words, more=""):
    return f'<text x="{x}" y="{y}" {more}>{escape(words)}</text>'


def strip(line, title, peer, y):
    yield text(LEFT - 14, y - 2, title, 'text-anchor="end"')
    yield text(LEFT - 14, y + 12, f"beside {peer}", 'text-anchor="end" font-size="11" fill="#555"')
    for number, ratio in enumerate(line["tried"].values()):
        yield f'<circle cx="{x_of(ratio)}" cy="{y + number * 8 % 21 - 10}" r="2.5" fill="{BLUE}" fill-opacity="0.45"/>'
    yield f'<rect x="{x_of(line["value"]) - 1.5}" y="{y - 16}" width="3" height="32"/>'
    yield text(LEFT + WIDTH + 16, y + 5, f"{line['value']:.2f} ×", 'font-weight="bold"')


def main():
    with open(sys.argv[1], encoding="utf-8") as file:
        results = json.load(file)
    lines = {line["name"]: line for line in results["lines"]}
    bottom = TOP + PITCH * len(SHOWN)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="750" height="{bottom + 28}" font-family="sans-serif" font-size="13">')
    print('<rect width="100%" height="100%" fill="white"/>')
    print(text(10, 22, results["device"], 'font-weight="bold"'))
    print(text(10, 40, "gputile's speed over its peer's. A dot is one case, and a bar their geometric mean."))
    for tick in TICKS:
        print(f'<path d="M{x_of(tick)} {TOP}V{bottom}" stroke="{"#555" if tick == 1 else "#ddd"}"/>')
        print(text(x_of(tick), bottom + 16, f"{tick:g} ×", 'text-anchor="middle" font-size="11"'))
    for place, (name, (title, peer)) in enumerate(SHOWN.items()):
        print(*strip(lines[f"{name}, mean"], title, peer, TOP + PITCH * place + PITCH // 2), sep="\n")
    print("</svg>")


if __name__ == "__main__":
    main()
