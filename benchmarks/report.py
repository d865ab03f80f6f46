"""Prints a run's results as Markdown tables, and plots the step times."""

import argparse
import datetime
import importlib.metadata
import json
import platform
import re
from collections.abc import Iterable
from pathlib import Path

import torch

# One case's results, by contender and then by metric.
Row = dict[str, dict[str, float]]
_BARS = {
    "paper": ("the paper's formula", "#b0b0b0"),
    "LoRA": ("peft's LoRA", "#e1a44c"),
    "ours": ("fused-peft", "#2563b0"),
    "Kronecker": ("fused-peft, Kronecker basis", "#7fb0ea"),
}


def describe_machine(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        cpuinfo = Path("/proc/cpuinfo")
        name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
        capability = torch.backends.cpu.get_cpu_capability()
        hardware = f"{name[1] if name else platform.machine()} ({capability}), {torch.get_num_threads()} threads"
    packages = {"torch", "triton", "peft", "timm", "transformers", "liger_kernel", "unsloth", "bitsandbytes"}
    versions = {each.name: each.version for each in importlib.metadata.distributions() if each.name in packages}
    return {"hardware": hardware, "date": datetime.date.today().isoformat(), **versions}


def save_results(path: Path, machine: dict[str, str], rows: dict[str, Row]) -> None:
    lines = ",\n".join(f"{json.dumps(case)}: {json.dumps(row)}" for case, row in rows.items())
    path.write_text(f'{{"machine": {json.dumps(machine)}, "rows": {{\n{lines}\n}}}}\n')


def format_tables(rows: dict[str, Row]) -> str:
    """Wall times with the contenders side by side; then any other metrics, with a line for each contender."""
    times = [
        {"Work, in ms": case}
        | {name: _format_number(metrics["ms"]) for name, metrics in row.items()}
        | {f"speed over {peer}": _format_speedup(row, peer) for peer in ("paper", "compact WY", "LoRA")}
        for case, row in rows.items()
        if "ours" in row and all("ms" in metrics for metrics in row.values())
    ]
    details = [
        {"Work": "" if index else case, "Of": name if list(row) != ["ours"] else ""}
        | {metric: _format_number(value) for metric, value in metrics.items()}
        for case, row in rows.items()
        for index, (name, metrics) in enumerate(row.items())
        if set(metrics) != {"ms"} or "ours" not in row
    ]
    return "\n\n".join(_format_markdown(lines) for lines in (times, details) if lines)


def _format_speedup(row: Row, peer: str) -> str:
    """The speedup of ours over ``peer``, in each mode that both have."""
    modes = [name.removeprefix("ours") for name in row if name.startswith("ours")]
    return ", ".join(f"{row[peer + m]['ms'] / row['ours' + m]['ms']:.2f}×{m}" for m in modes if peer + m in row)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_markdown(lines: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for line in lines for column, cell in line.items() if cell))
    columns.sort(key=lambda column: column.startswith("speed over"))
    alignments = ["---" if column.startswith(("Work", "Of")) else "--:" for column in columns]
    cells: Iterable[list[str]] = ([line.get(column, "") for column in columns] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in (columns, alignments, *cells))


def plot_steps(rows: dict[str, Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.4 + 0.7 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, (name, (label, color)) in enumerate(_BARS.items()):
        ratios = {i: row[name]["ms"] / row["frozen"]["ms"] for i, row in enumerate(rows.values()) if name in row}
        if ratios:
            positions = [index + 0.21 * (offset - 1) for index in ratios]
            bars = axes.barh(positions, list(ratios.values()), 0.21, label=label, color=color)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08)
    axes.set_yticks(range(len(rows)), list(rows), fontsize=9)
    axes.set(xlabel="time over the frozen model's (shorter is better)", ylim=(len(rows) - 0.4, -0.5))
    figure.suptitle(title, fontsize=10)
    figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("directory", type=Path, help="the --output of python -m benchmarks")
    parser.add_argument("--plot", type=Path, help="plot the steps suite into this image file")
    options = parser.parse_args(arguments)
    results = {path.stem: json.loads(path.read_text()) for path in sorted(options.directory.glob("*.json"))}
    results = {suite: result for suite, result in results.items() if "rows" in result}
    if not results or (options.plot and "steps" not in results):
        parser.error(f"{options.directory} holds no results{' of the steps suite' if options.plot else ''}")
    for suite, result in results.items():
        description = ", ".join(f"{name} {value}" for name, value in result["machine"].items())
        print(f"## {suite}\n\n{description}\n\n{format_tables(result['rows'])}\n")
    if options.plot:
        plot_steps(
            results["steps"]["rows"], "{hardware}, {precision}".format(**results["steps"]["machine"]), options.plot
        )


if __name__ == "__main__":
    main()
