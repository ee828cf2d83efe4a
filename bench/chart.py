"""The chart that the speed benchmark draws with `--chart`."""

import matplotlib.pyplot as plt

_BARS = {
    "backend --fast": ("scoreproxy backend, --fast", "#0b4f8a"),
    "backend": ("scoreproxy backend", "#2b83d6"),
    "local-completions": ("scoreproxy, local-completions", "#9cc7f0"),
    "forced tokens": ("forced tokens on llama-server", "#8a8a8a"),
    "hf, float32": ("lm-eval hf, float32", "#d0d0d0"),
}
_TASKS = {"hellaswag": "HellaSwag", "arc": "ARC", "mmlu": "MMLU", "truthfulqa": "TruthfulQA"}


def draw(speedup, path):
    plt.rcParams |= {"svg.fonttype": "none", "font.family": "sans-serif", "font.size": 9}
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    rows = [row for row in _BARS if row in speedup]
    width = 0.85 / len(rows)
    for place, row in enumerate(rows):
        label, colour = _BARS[row]
        positions = [n + (place - (len(rows) - 1) / 2) * width for n in range(len(_TASKS))]
        heights = [speedup[row][task] for task in _TASKS]
        axes.bar_label(axes.bar(positions, heights, width, label=label, color=colour), fmt="%.1f")
    axes.set_xticks(range(len(_TASKS)), _TASKS.values())
    axes.set_ylabel("speed, as a multiple of forced tokens")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper center")
    figure.savefig(path, metadata={"Date": None})
