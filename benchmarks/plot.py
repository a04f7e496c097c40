"""Draws docs/performance.svg from the table of rates in docs/performance.md. It needs matplotlib.

python benchmarks/plot.py
"""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLORS = {"Yoke": "#2563eb", "OpenVINO": "#94a3b8", "llama.cpp": "#d6b98c"}

lines = (DOCS / "performance.md").read_text().splitlines()
table = itertools.dropwhile(lambda line: not line.startswith("| Model | Engine |"), lines)
header, _, *rows = (
    [cell.strip() for cell in line.split("|")[1:-1]] for line in itertools.takewhile(bool, table)
)
models: dict[str, dict[str, list[float]]] = {}
for model, engine, *cells in rows:
    rates = models.setdefault(model or next(reversed(models)), {})
    if engine in (*COLORS, "Limit"):
        rates[engine] = [float(cell.replace(",", "") or "nan") for cell in cells]

plt.rcParams |= {
    "svg.fonttype": "none",
    "svg.hashsalt": "yoke",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
figure, panels = plt.subplots(1, len(models), figsize=(11, 3.4), layout="constrained")
for panel, (model, rates) in zip(panels, models.items(), strict=True):
    places = range(len(header) - 2)
    for index, (engine, color) in enumerate(COLORS.items()):
        panel.bar(
            [place + 0.27 * (index - 1) for place in places], rates[engine], 0.27, color=color, label=engine
        )
    panel.hlines(
        rates["Limit"], [p - 0.4 for p in places], [p + 0.4 for p in places], "#111", ":", label="Limit"
    )
    panel.set(title=model, xticks=places, xticklabels=header[2:])
panels[0].set_ylabel("tokens a second")
panels[0].legend(loc="upper right", frameon=False, fontsize="small")
figure.savefig(DOCS / "performance.svg", metadata={"Date": None})
