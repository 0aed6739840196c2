"""Draws saved results: each contender's speed as a multiple of stock PyTorch's, by group."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.results import FA3, FA4, FLEX, OURS, PHASES, STOCK, Result, Run, geometric_mean

STYLES = {
    OURS: ("sdpa_ext", "#d9480f"),
    "cudnn": ("cuDNN", "#495057"),
    "flash": ("PyTorch flash", "#909aa3"),
    "efficient": ("PyTorch efficient", "#ced4da"),
    "math": ("PyTorch math", "#b5a98f"),
    "default": ("PyTorch's own choice", "#5f7d6e"),
    FLEX: ("FlexAttention", "#4c8bc9"),
    FA3: ("FlashAttention-3", "#2f9e44"),
    FA4: ("FlashAttention-4", "#8ce99a"),
}
TITLES = {"forward": "Forward", "step": "Forward and backward"}
BAR_WIDTH = 0.2


def speeds(results: list[Result], phase: str) -> dict[str, float]:
    """Geometric means, for the contenders that ran every one of the cases."""
    means = {
        name: geometric_mean(r.speedup(name, STOCK, phase) for r in results) for name in STYLES
    }
    return {name: mean for name, mean in means.items() if mean is not None}


def draw(clusters: dict[str, list[Result]], title: str) -> Figure:
    figure = Figure(figsize=(max(1.85 * len(clusters), 7.5), 5.5), layout="constrained")
    drawn = set()
    for axes, phase in zip(figure.subplots(len(PHASES), sharex=True), PHASES, strict=True):
        for centre, results in enumerate(clusters.values()):
            cluster = speeds(results, phase)
            drawn |= set(cluster)
            width = min(BAR_WIDTH, 0.9 / max(len(cluster), 1))
            for index, (name, speed) in enumerate(cluster.items()):
                position = centre + (index - (len(cluster) - 1) / 2) * width
                bars = axes.bar(position, speed, 0.92 * width, color=STYLES[name][1], zorder=2)
                axes.bar_label(bars, fmt="%.2f", size=7, weight="bold" if name == OURS else None)
        axes.axhline(1, color="#adb5bd", linewidth=0.6, zorder=1)
        axes.set_title(TITLES[phase], loc="left", size=10)
        axes.set_xticks(range(len(clusters)), list(clusters))
        axes.tick_params(labelbottom=True, bottom=False)
        axes.margins(y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    legend = [
        Patch(label=label, color=color) for name, (label, color) in STYLES.items() if name in drawn
    ]
    figure.legend(
        handles=legend, loc="outside lower center", ncols=min(len(legend), 4), frameon=False
    )
    figure.supylabel("Speed over the fastest stock backend", size=10)
    figure.suptitle(title, size=11)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a later file's cases replace others")
    parser.add_argument("--output", type=Path, default=Path("benchmark.png"), help=".png or .svg")
    parser.add_argument("--groups", nargs="+", help="default: all in the files")
    parser.add_argument("--by-case", action="store_true", help="draw each case, not group means")
    arguments = parser.parse_args()
    run = Run.load(*arguments.files)
    groups = run.groups()
    if missing := set(arguments.groups or ()) - set(groups):
        parser.error(f"no results for {', '.join(sorted(missing))}; there are {', '.join(groups)}")
    clusters = {name: groups[name] for name in arguments.groups or groups}
    if arguments.by_case:
        clusters = {result.case: [result] for results in clusters.values() for result in results}
    title = f"{run.setup['device']}, torch {run.setup['torch']}"
    draw(clusters, title).savefig(arguments.output, dpi=130)


if __name__ == "__main__":
    main()
