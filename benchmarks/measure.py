"""Runs every benchmark on one dataset, for either popseg or the baseline."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import baseline, product
from benchmarks.case import BenchmarkCase, build_case

BENCHMARKS = {
    "base-step": (product.time_base_step, baseline.time_base_step),
    "novel-grid": (product.time_novel_grid, baseline.time_novel_grid),
    "evaluate-grid": (product.time_evaluate_grid, baseline.time_evaluate_grid),
    "predict": (product.time_predict, baseline.time_predict),
}


def run_benchmarks(dataset: str, *, use_popseg: bool, quick: bool) -> dict[str, dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as directory:
        os.environ["POPSEG_CACHE"] = directory
        case = build_case(dataset, Path(directory), quick=quick)
        on_gpu = case.on_gpu
        processor = f"{_read_proc_field('/proc/cpuinfo', 'model name')}, {case.threads} cores"
        for name, (time_popseg, time_baseline) in BENCHMARKS.items():
            _reset_peak_memory(on_gpu)
            timing = (time_popseg if use_popseg else time_baseline)(case)
            implementation = "popseg" if use_popseg else "baseline"
            print(f"{name:14}{dataset:5}{implementation:9}{timing.seconds:14,.4f} s", flush=True)
            results[name] = {
                **timing._asdict(),
                "projected": name.endswith("-grid"),
                "peak_memory_gb": _get_peak_memory_bytes(on_gpu) / 1e9,
                "precision": _describe_precision(case, name, use_popseg=use_popseg),
                "hardware": torch.cuda.get_device_name() if on_gpu else processor,
            }
        if use_popseg and on_gpu:
            step_result = results["base-step"]
            step_result["share_of_peak"] = product.measure_peak_flops_fraction(case, step_result["seconds"])
            step_result["loaded_images_per_second"] = product.measure_loading_rate(case)
    return results


def _describe_precision(case: BenchmarkCase, name: str, *, use_popseg: bool) -> str:
    if not use_popseg and case.on_gpu and name != "predict":
        return "the faster of fp32 and fp16"
    return case.short_plan.bases[0].precision if use_popseg or name == "base-step" else "fp32"


def _reset_peak_memory(on_gpu: bool) -> None:
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def _get_peak_memory_bytes(on_gpu: bool) -> int:
    """Returns the peak allocated GPU memory if `on_gpu`, or else the peak resident set size."""
    return (
        torch.cuda.max_memory_allocated()
        if on_gpu
        else 1024 * int(_read_proc_field("/proc/self/status", "VmHWM").split()[0])
    )


def _read_proc_field(file: str, name: str) -> str:
    return re.findall(rf"{name}\s*:\s*(.+)", Path(file).read_text())[0]
