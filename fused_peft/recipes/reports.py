"""A run's reports: the loss plot and the per-class accuracy table."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fused_peft.serialization.adapter_file import write_file_atomically

LOSS_PLOT, ACCURACY_TABLE = "loss.png", "accuracy.csv"

ExampleScores = Sequence[tuple[str, bool]]  # per example: the expected class or answer, and whether it was predicted


def compute_accuracy(scores: ExampleScores) -> float:
    return sum(correct for _, correct in scores) / len(scores)


def plot_losses(losses: list[float], steps_per_epoch: int, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    means = np.reshape(losses, (-1, steps_per_epoch)).mean(1)
    axes.plot(np.arange(1, len(losses) + 1) / steps_per_epoch, losses, color="0.75", linewidth=0.8, label="each step")
    axes.plot(np.arange(len(means)) + 0.5, means, marker=".", label="mean of each epoch")
    axes.set(xlabel="epochs", ylabel="training loss", xlim=(0, len(means)), ylim=(0, None))
    axes.legend()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    write_file_atomically(path, buffer.getvalue())


def write_accuracy_table(scores: ExampleScores, path: Path) -> None:
    """Write a CSV file with one row per class, in ascending order of accuracy."""
    totals, correct = Counter(name for name, _ in scores), Counter(name for name, is_correct in scores if is_correct)
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["class", "examples", "correct", "accuracy"])
    for name in sorted(totals, key=lambda name: (correct[name] / totals[name], name)):
        writer.writerow([_escape_formula(name), totals[name], correct[name], round(correct[name] / totals[name], 4)])
    write_file_atomically(path, text.getvalue().encode("utf-8-sig"))  # Excel reads UTF-8 only after a byte-order mark


def _escape_formula(cell: str) -> str:
    """Prefix a cell that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
