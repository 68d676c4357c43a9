"""python -m benchmarks.paired RUN EXACT_RUN: prints paired mIoU differences between two sweeps."""

import argparse
from pathlib import Path

from orchestrator.report.frames import load_results
from orchestrator.report.paired import compute_paired_difference
from orchestrator.report.variants import FEW_SHOT_METRICS, SummaryIndex, group_by_cell
from orchestrator.storage.run_directory import RunDirectory


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.paired", description="The first run minus the second."
    )
    parser.add_argument("runs", type=Path, nargs=2, metavar="DIR")
    first, second = (load_results(RunDirectory(path)) for path in parser.parse_args().runs)
    reference_trials, summary = group_by_cell(second.trials), SummaryIndex(first)
    print("Mean ± half the 95% confidence interval over seeds, in points")
    for (variant, shot), trials in group_by_cell(first.trials).items():
        differences = compute_paired_difference(
            trials, reference_trials[variant, shot], list(FEW_SHOT_METRICS)
        )
        scores = ", ".join(
            f"{name} {difference}"
            for name, difference in zip(FEW_SHOT_METRICS.values(), differences, strict=True)
        )
        print(f"{summary.format_label(variant)}, {shot}-shot: {scores}")


if __name__ == "__main__":
    main()
