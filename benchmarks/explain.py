"""Lists one decoder step's launches with their estimated time, and the tensors that are alive at its peak."""

import argparse
from collections import Counter

from benchmarks import cost, decoder
from benchmarks.cases import LANGUAGE_MODELS
from benchmarks.counting import Counts, Launch


def format_totals(name: str, counts: Counts, floor: Counts) -> str:
    added_ms = counts.estimated_ms - floor.estimated_ms
    return (
        f"{name:20}{counts.estimated_ms:8.2f} ms estimated ({added_ms:+.2f}, {added_ms / floor.estimated_ms:+.1%})"
        f"{counts.launch_count:7} launches ({counts.launch_count / floor.launch_count:.2f}×)"
        f"{counts.peak_bytes / 1e6:7,.0f} MB at the peak ({counts.peak_bytes / floor.peak_bytes:.2f}×)"
    )


def format_launches(counts: Counts, floor: Counts) -> str:
    """One line for each operator and shapes, sorted by the time that it adds to the floor's."""
    own, common = Counter(counts.launches), Counter(floor.launches)

    def get_added_ms(launch: Launch) -> float:
        return (own[launch] - common[launch]) * launch.estimated_ms

    lines = [f"{'added ms':>9}{'ms':>8}{'count':>6}{'floor':>6}{'MB each':>9}{'GFLOP':>8}  operator"]
    lines += [
        f"{get_added_ms(launch):9.3f}{own[launch] * launch.estimated_ms:8.3f}{own[launch]:6}{common[launch]:6}"
        f"{launch.moved_bytes / 1e6:9.1f}{launch.flops / 1e9:8.1f}  {launch.name} {launch.format_operands()}"
        for launch in sorted(own | common, key=get_added_ms, reverse=True)
    ]
    return "\n".join(lines)


def format_peak(counts: Counts) -> str:
    """The live tensors in the order of allocation, each with the index of the launch that follows it."""
    large = [tensor for tensor in counts.peak_allocations if tensor.byte_count >= counts.peak_bytes / 1000]
    index = counts.peak_allocations[-1].launch_index
    nearby = ", ".join(launch.name for launch in counts.launches[max(0, index - 3) : index + 2])
    lines = [f"The peak is at launch {index} of {len(counts.launches)}, among: {nearby}"]
    lines += [f"{t.byte_count / 1e6:9.1f} MB  #{t.launch_index:<5} {t.operator} {list(t.shape)}" for t in large]
    remainder = counts.peak_bytes - sum(tensor.byte_count for tensor in large)
    return "\n".join([*lines, f"{remainder / 1e6:9.1f} MB  in {len(counts.peak_allocations) - len(large)} others"])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.explain", description=__doc__)
    parser.add_argument("contenders", nargs="+", choices=decoder.CONTENDERS)
    parser.add_argument("--model", choices=LANGUAGE_MODELS, default="7B", help="gives the widths")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, nargs=2, default=(4, 2048), metavar=("BATCH", "LENGTH"))
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--nf4", action="store_true")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--launches", action="store_true", help="list the launches, grouped by operator and shapes")
    parser.add_argument("--peak", action="store_true", help="list the tensors that are alive at the peak")
    options = parser.parse_args(arguments)
    variant = {name: getattr(options, name) for name in ("checkpointing", "dropout", "nf4", "rank")}
    case = decoder.DecoderStep(options.model, options.layers, *options.tokens, **variant)
    results = cost.count_case(case, [decoder.FLOOR, *options.contenders], count_calls=False)
    if decoder.FLOOR not in results:
        parser.error("the floor needs liger-kernel, and --nf4 needs bitsandbytes")
    print(case)
    for name, counts in results.items():
        print(format_totals(name, counts, results[decoder.FLOOR]))
        if options.launches and name in options.contenders:
            print(format_launches(counts, results[decoder.FLOOR]))
        if options.peak and name in options.contenders:
            print(format_peak(counts))


if __name__ == "__main__":
    main()
