"""Distributes batches of update jobs over the cluster with Ray Tune."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray import tune

from orchestrator.cluster import worker
from orchestrator.cluster.allocation import ResourceAllocation
from orchestrator.cluster.dispatch import DispatchActor
from orchestrator.cluster.progress import start_driver_actor
from orchestrator.cluster.temporary_directories import create_temporary_directory
from orchestrator.config.directories import get_feature_cache_directory
from orchestrator.config.settings import ResourceSettings
from orchestrator.execution.failures import describe_failure
from orchestrator.planning.jobs import UpdateJob


def run_tuner(
    trainable: Callable[[dict[str, Any]], None],
    allocation: ResourceAllocation,
    param_space: dict[str, Any] | None = None,
    callbacks: Sequence[tune.Callback] = (),
    max_restarts: int = worker.MAX_RAY_RESTARTS,
    **config: Any,
) -> list[str]:
    """Runs `trainable` over `param_space`, and returns the error messages of the failed trials.

    The tuner is never restored, because a restored one ignores a wider grid and repeats finished trials.
    The run directory records which jobs are finished, so Tune's files are deleted.
    """
    with create_temporary_directory() as temporary_directory:
        results = tune.Tuner(
            tune.with_resources(trainable, {"cpu": allocation.thread_count, "gpu": allocation.gpu_count}),
            param_space=param_space,
            tune_config=tune.TuneConfig(
                reuse_actors=True, max_concurrent_trials=allocation.concurrency, **config
            ),
            run_config=tune.RunConfig(
                storage_path=str(temporary_directory),
                failure_config=tune.FailureConfig(max_failures=max_restarts),
                callbacks=list(callbacks),
                verbose=0,
            ),
        ).fit()
        return [describe_failure(error) for error in results.errors]


def run_update_batches(
    job_batches: Sequence[Sequence[UpdateJob]],
    cache_keys: Sequence[str],
    names: Mapping[str, str],
    context: worker.WorkerContext,
    allocation: ResourceAllocation,
    resources: ResourceSettings,
) -> list[str]:
    """Runs one Tune trial for each of `job_batches`, and returns the error messages of the failed trials."""
    batch_refs = [
        ray.put((job_batch, {job.key: names[job.key] for job in job_batch})) for job_batch in job_batches
    ]
    dispatcher = None if context.local else start_driver_actor(DispatchActor, cache_keys)

    def run_batch(config: dict[str, Any]) -> None:
        batch_index = config["trial"]
        if dispatcher:
            node_cache_keys = [
                views.parent.name for views in get_feature_cache_directory(resources).glob("*/views")
            ]
            node_id = ray.get_runtime_context().get_node_id()
            batch_index = ray.get(dispatcher.claim_batch.remote(batch_index, node_id, node_cache_keys))
        jobs, batch_names = ray.get(batch_refs[batch_index])
        worker.run_updates(jobs, batch_names, context, allocation.thread_count)

    return run_tuner(run_batch, allocation, {"trial": tune.grid_search(list(range(len(job_batches))))})
