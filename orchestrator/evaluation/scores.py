"""Reads one trial's scores from the run directory."""

import numpy as np

from orchestrator.config.protocols import PROTOCOLS
from orchestrator.evaluation import metrics
from orchestrator.planning.jobs import ScoreJob
from orchestrator.storage.files import open_arrays
from orchestrator.storage.run_directory import RunDirectory


def read_trial_scores(job: ScoreJob, run_directory: RunDirectory, has_background: bool) -> dict[str, float]:
    with open_arrays(run_directory.get_job_file(job, "scores.npz")) as stored:
        counts = metrics.count_class_pixels(stored["confusion"][-1:])
    is_novel = np.isin(np.arange(job.base.class_count), job.base.novel)[None]
    summary = metrics.summarize_scores(counts, is_novel, PROTOCOLS[job.base.protocol], has_background)
    return {name: float(values[0]) for name, values in summary.items()}
