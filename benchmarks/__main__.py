"""python -m benchmarks [--quick] [--dataset NAME] [--json FILE]"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.measure import BENCHMARKS, run_benchmarks
from orchestrator.cluster.local import ALLOCATOR_SETTINGS

_DATASETS = ["voc", "coco"]


def _run_in_subprocess(dataset: str, *, use_popseg: bool, quick: bool) -> dict[str, dict[str, Any]]:
    """Runs popseg with its workers' allocator settings, or the baseline with the defaults, as released."""
    with (
        patch.dict(os.environ, ALLOCATOR_SETTINGS if use_popseg else {}),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
    ):
        return executor.submit(run_benchmarks, dataset, use_popseg=use_popseg, quick=quick).result()


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Times popseg beside the literal baseline."
    )
    parser.add_argument("--quick", action="store_true", help="time a quarter as many steps")
    parser.add_argument("--dataset", choices=_DATASETS, help="time only this dataset")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    arguments = parser.parse_args()
    results = []
    for dataset in [arguments.dataset] if arguments.dataset else _DATASETS:
        product, baseline = (
            _run_in_subprocess(dataset, use_popseg=use_popseg, quick=arguments.quick)
            for use_popseg in (True, False)
        )
        for name in BENCHMARKS:
            result, baseline_result = product[name], baseline[name]
            ratio = baseline_result["seconds"] / result["seconds"]
            times = f"{result['seconds']:,.3f} s against {baseline_result['seconds']:,.3f} s"
            print(f"{name:14}{dataset:5}{ratio:7.1f}x   {times}", flush=True)
            baseline_fields = {
                f"baseline_{key}": baseline_result[key] for key in ("seconds", "peak_memory_gb", "precision")
            }
            results.append({"name": name, "dataset": dataset, "ratio": ratio} | result | baseline_fields)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
