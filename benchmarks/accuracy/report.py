"""Markdown tables and the plot, computed only from stored results."""

import os
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.accuracy.methods import CLASSIFIER_METHODS
from benchmarks.accuracy.results import Record, select_best_lr

# The SRSA paper's Table 1, with the directory names that the common VTAB-1k archives use.
VTAB_GROUPS = {
    "Natural": [
        ("cifar", "cifar100"),
        ("caltech101",),
        ("dtd",),
        ("oxford_flowers102", "flowers102"),
        ("oxford_iiit_pet", "pets"),
        ("svhn",),
        ("sun397",),
    ],
    "Specialized": [
        ("patch_camelyon", "camelyon"),
        ("eurosat",),
        ("resisc45",),
        ("diabetic_retinopathy", "retinopathy"),
    ],
    "Structured": [
        ("clevr_count",),
        ("clevr_dist", "clevr_distance"),
        ("dmlab",),
        ("kitti", "kitti_dist"),
        ("dsprites_loc",),
        ("dsprites_ori",),
        ("smallnorb_azi",),
        ("smallnorb_ele",),
    ],
}


@dataclass(frozen=True)
class Score:
    """One method's test runs on one data set, at the selected learning rate."""

    percents: list[float]
    lr: float
    adapter_parameters: int
    trained_parameters: int
    is_grid_edge: bool = False  # `lr` is the lowest or highest rate of the search

    @property
    def mean(self) -> float:
        return statistics.mean(self.percents)

    @property
    def stdev(self) -> float:
        return statistics.stdev(self.percents) if len(self.percents) > 1 else 0.0

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + (f" ± {self.stdev:.1f}" if len(self.percents) > 1 else "")


Scores = dict[str, dict[str, Score]]  # by data set, then method


def compute_scores(content: Record) -> Scores:
    groups = defaultdict(list)
    for run in content["runs"]:
        groups[run["data"], run["method"]].append(run)
    scores: Scores = defaultdict(dict)
    for (name, method), runs in groups.items():
        lr = select_best_lr(runs) or runs[-1]["lr"]
        if percents := [100 * run["accuracy"] for run in runs if run["split"] == "test" and run["lr"] == lr]:
            adapter, head = runs[0]["adapter_parameters"], runs[0]["head_parameters"]
            grid = sorted(run["lr"] for run in runs if run["split"] == "validation")
            scores[name][method] = Score(percents, lr, adapter, adapter + head, lr in grid[:1] + grid[-1:])
    return dict(sorted(scores.items()))


def format_markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def format_table(scores: Scores) -> str:
    """Tabulate test accuracy in percent, as mean ± standard deviation over the seeds."""
    if groups := _group_vtab_tasks(scores):
        return _format_vtab_table(scores, groups)
    rows = [["Method", "Adapter parameters", *(title for name in scores for title in (name, "lr"))]]
    for method, spec in CLASSIFIER_METHODS.items():
        cells = [by_method.get(method) for by_method in scores.values()]
        if first := next(filter(None, cells), None):
            texts = [
                text
                for cell in cells
                for text in ((str(cell), f"{cell.lr:g}" + "†" * cell.is_grid_edge) if cell else ("", ""))
            ]
            rows.append([spec.label, f"{first.adapter_parameters:,}", *texts])
    return format_markdown(rows)


def update_page(content: Record, page: Path, plot_path: Path) -> None:
    """Replace the text between the results markers of the Markdown file `page` by the table and the plot."""
    start, end = "<!-- results -->", "<!-- end of results -->"
    if not (match := re.search(f"{start}.*{end}", text := page.read_text(encoding="utf-8"), re.DOTALL)):
        raise ValueError(f"{page} has no section between {start} and {end}")
    table = format_table(compute_scores(content))
    versions = ", ".join(f"{name} {version}" for name, version in content["versions"].items())
    caption = f"Measured in {content['setup']['precision']} on {content['machine']}, with {versions}."
    if "†" in table:
        caption += "\n† The best rate was at an end of the grid, so one outside it may do better."
    image = f"![Test accuracy of each method]({Path(os.path.relpath(plot_path, page.parent)).as_posix()})"
    page.write_text(text.replace(match[0], "\n\n".join([start, table, caption, image, end])), encoding="utf-8")


def _group_vtab_tasks(scores: Scores) -> dict[str, list[str]]:
    """Return the data sets by VTAB group, or nothing unless all of them are VTAB tasks."""
    groups = {
        group: [name for aliases in tasks for name in scores if name.lower() in aliases]
        for group, tasks in VTAB_GROUPS.items()
    }
    is_vtab = sum(map(len, groups.values())) == len(scores)
    return {group: names for group, names in groups.items() if names} if is_vtab else {}


def _find_complete_methods(scores: Scores) -> list[str]:
    return [method for method in CLASSIFIER_METHODS if all(method in by_method for by_method in scores.values())]


def _format_vtab_table(scores: Scores, groups: dict[str, list[str]]) -> str:
    titles = [title for group, names in groups.items() for title in (*names, f"{group} mean")]
    rows = [["Method", *titles, "Mean total", "Params (M)"]]
    for method in _find_complete_methods(scores):
        percents = []
        for names in groups.values():
            tasks = [scores[name][method].mean for name in names]
            percents += [*tasks, statistics.mean(tasks)]
        total = _compute_vtab_total(scores, method)
        percents.append(total.mean)
        millions = total.trained_parameters / 1e6
        rows.append([CLASSIFIER_METHODS[method].label, *(f"{p:.1f}" for p in percents), f"{millions:.2f}"])
    return format_markdown(rows)


def _compute_vtab_total(scores: Scores, method: str) -> Score:
    """Average the tasks, as the paper does. The mean of the three groups would be about two points higher."""
    cells = [by_method[method] for by_method in scores.values()]
    total = statistics.mean(cell.mean for cell in cells)
    return Score([total], 0, cells[0].adapter_parameters, round(statistics.mean(c.trained_parameters for c in cells)))


def plot_scores(content: Record, path: Path) -> None:
    """Plot accuracy against parameter count and step time, with one row per data set or one for VTAB's mean."""
    scores = compute_scores(content)
    if _group_vtab_tasks(scores):
        scores = {"VTAB-1k": {method: _compute_vtab_total(scores, method) for method in _find_complete_methods(scores)}}
    step_ms = content.get("step_time", {}).get("milliseconds", {})
    figure = Figure(figsize=(10, 3.2 * len(scores) + 0.8), layout="constrained")
    grid = figure.subplots(len(scores), 2 if step_ms else 1, sharey="row", sharex="col", squeeze=False)
    legend = {}
    for axes, (name, by_method) in zip(grid, scores.items(), strict=True):
        for index, (method, spec) in enumerate(CLASSIFIER_METHODS.items()):
            if score := by_method.get(method):
                style = {"color": f"C{index}", "marker": "o" if spec.is_fused else "s", "capsize": 3, "ls": ""}
                for axis, x in zip(axes, (score.trained_parameters, step_ms.get(method)), strict=False):
                    if x is not None:
                        legend[spec.label] = axis.errorbar(x, score.mean, score.stdev, **style)
        axes[0].set(xscale="log", ylabel=f"{name}: test accuracy (%)")
        for axis in axes:
            axis.grid(alpha=0.3)
    grid[-1][0].set_xlabel("Trained parameters, head included")
    if step_ms:
        grid[-1][1].set(xlabel=f"Training step (ms) on {content['step_time']['machine']}", xlim=(0, None))
    settings = content["setup"]["settings"]
    size = f", {settings['image_size']} px" if settings["image_size"] else ""
    figure.suptitle(f"{settings['model']}{size}, {settings['epochs']} epochs, batch {settings['batch_size']}")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
