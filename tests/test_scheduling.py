"""The order in which base jobs start, on the driver with a mock of Ray and in the simulator."""

from functools import partial
from types import SimpleNamespace

import pytest
import ray

from orchestrator.cluster import bases
from orchestrator.cluster.allocation import ResourceAllocation, build_simulated_cluster
from orchestrator.cluster.runner import Runner
from orchestrator.config.machine import Machine
from orchestrator.config.settings import ResourceSettings
from orchestrator.planning.estimate import START_SECONDS, Estimate, estimate_work
from orchestrator.planning.plan import PendingJobs
from orchestrator.planning.simulation import simulate_sweep
from orchestrator.storage.run_directory import RunDirectory
from popseg_datasets.catalog import BUILTIN_DATASETS
from tests.test_plan import plan_sweep

VOC_SIZES = BUILTIN_DATASETS["voc"].sizes
POP, PARENT, SHORT_CHILD, LONG_CHILD = "pop-fold0", "bam-fold0", "bam-fold0-shot1", "bam-fold0-shot5"
DURATIONS = {POP: 4, PARENT: 2, SHORT_CHILD: 3, LONG_CHILD: 5}


class MockDriver:
    """Runs `train_bases` on a virtual clock. `outcomes` lists the results of each job's first attempts."""

    def __init__(self, directory, monkeypatch, outcomes=None):
        self.plan = plan_sweep("methods=pop,bam", "folds=0", "shots=1,5", "seeds=0")
        self.run_directory, self.outcomes = RunDirectory(directory), outcomes or {}
        self.time, self.trainers, self.start_events, self.yield_times = 0, [], [], []
        mock_ray = SimpleNamespace(
            remote=lambda **options: lambda function: SimpleNamespace(remote=self.start_trainer),
            wait=self.wait_for_trainers,
            get=self.finish_trainer,
            exceptions=ray.exceptions,
        )
        monkeypatch.setattr(bases, "ray", mock_ray)
        monkeypatch.setattr(bases, "get_driver_node_selector", dict)
        monkeypatch.setattr(bases, "draw_base_schedule", lambda job, split: SimpleNamespace(steps=1))

    def start_trainer(self, job_batches, names, context, allocation):
        batch_names = [[names[job.key] for job in job_batch] for job_batch in job_batches]
        self.start_events.append((self.time, batch_names))
        end_time = self.time + max(sum(map(DURATIONS.get, batch)) for batch in batch_names)
        self.trainers.append((end_time, [job for job_batch in job_batches for job in job_batch]))
        return len(self.trainers) - 1

    def wait_for_trainers(self, refs, num_returns=1, timeout=None):
        if timeout is None:
            self.time = max(self.time, min(self.trainers[ref][0] for ref in refs))
        return [ref for ref in refs if self.trainers[ref][0] <= self.time][:num_returns], []

    def finish_trainer(self, ref):
        for job in self.trainers[ref][1]:
            if job.parent and not self.run_directory.is_done(job.parent):
                continue
            match (self.outcomes.get(self.plan.names[job.key]) or ["done"]).pop(0):
                case "done":
                    self.run_directory.mark_finished(job)
                case "failed":
                    self.run_directory.mark_failed(job, "it diverged")
                case "crashed":
                    raise ray.exceptions.WorkerCrashedError

    def train_bases(self, concurrency, *, is_long=True, jobs=None):
        def estimate_durations(pending_jobs):
            duration = sum(DURATIONS[self.plan.names[job.key]] for job in pending_jobs.bases)
            return Estimate({"base training": duration * (1000 if is_long else 1)}, 0, 0)

        workspace = SimpleNamespace(run_directory=self.run_directory, index=SimpleNamespace(train=None))
        context = SimpleNamespace(local=True, report=SimpleNamespace(register_totals=lambda *totals: None))
        runner = Runner(workspace, context, Machine(2, 0, False), self.plan.names)
        vars(runner)["estimate_work"] = estimate_durations
        allocation = ResourceAllocation(concurrency, 1, 1, 1)
        for _ in bases.train_bases(self.plan.bases if jobs is None else jobs, runner, allocation):
            self.yield_times.append(self.time)

    def list_started_names(self):
        return [name for _, batches in self.start_events for batch in batches for name in batch]

    def read_failures(self):
        reasons = {self.plan.names[job.key]: self.run_directory.read_failure(job) for job in self.plan.bases}
        return {name: reason for name, reason in reasons.items() if reason}


@pytest.fixture
def create_driver(tmp_path, monkeypatch):
    return partial(MockDriver, tmp_path, monkeypatch)


def test_the_longest_chain_starts_first(create_driver):
    (driver := create_driver()).train_bases(1)
    assert driver.list_started_names() == [PARENT, LONG_CHILD, POP, SHORT_CHILD]


def test_children_start_on_separate_trainers_when_their_parent_is_done(create_driver):
    (driver := create_driver()).train_bases(4)
    assert driver.start_events == [(0, [[PARENT]]), (0, [[POP]]), (2, [[LONG_CHILD]]), (2, [[SHORT_CHILD]])]
    assert driver.yield_times == [4, 5, 7]


def test_updates_wait_while_children_are_queued_or_starting(create_driver, monkeypatch):
    monkeypatch.setitem(DURATIONS, POP, 1)
    (driver := create_driver()).train_bases(4)
    assert driver.yield_times == [5, 7]


def test_a_resumed_sweep_starts_the_children_of_a_finished_parent(create_driver):
    driver = create_driver()
    children = [job for job in driver.plan.bases if job.parent]
    driver.run_directory.mark_finished(children[0].parent)
    driver.train_bases(2, jobs=children)
    assert driver.start_events == [(0, [[LONG_CHILD]]), (0, [[SHORT_CHILD]])]


def test_no_jobs_yield_once(create_driver):
    (driver := create_driver()).train_bases(2, jobs=[])
    assert (driver.start_events, driver.yield_times) == ([], [0])


def test_a_short_sweep_shares_one_trainer(create_driver):
    (driver := create_driver()).train_bases(2, is_long=False)
    assert driver.start_events == [(0, [[PARENT, SHORT_CHILD, LONG_CHILD], [POP]])]


@pytest.mark.parametrize("outcomes", [["failed"], ["crashed"] * 3, ["returned"] * 3])
def test_children_of_a_failed_parent_are_not_started(create_driver, outcomes):
    attempt_count = len(outcomes)
    (driver := create_driver({PARENT: list(outcomes)})).train_bases(4)
    assert sorted(driver.list_started_names()) == [PARENT] * attempt_count + [POP]
    assert list(driver.read_failures()) == [PARENT]


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("outcome", ["crashed", "returned"])
def test_unfinished_jobs_are_retried_without_charging_children_for_their_parent(
    create_driver, outcome, is_long
):
    driver = create_driver({PARENT: [outcome] * 2, LONG_CHILD: [outcome] * 2})
    driver.train_bases(2, is_long=is_long)
    assert all(map(driver.run_directory.is_done, driver.plan.bases))


def simulate_plan(plan, gpu_count, resources=None):
    machine, resources = Machine(16 * gpu_count, gpu_count, True), resources or ResourceSettings()
    cluster = build_simulated_cluster(plan.bases, machine, resources, VOC_SIZES[0])
    return simulate_sweep(PendingJobs(plan.bases, plan.updates, plan.scores), cluster, resources, VOC_SIZES)


def estimate_gpu_seconds(base_jobs, updates=(), scores=()):
    """Returns the time on one GPU, without start-ups."""
    estimate = estimate_work(PendingJobs(base_jobs, updates, scores), Machine(16, 1, True), *VOC_SIZES)
    return estimate.total_seconds - estimate.seconds["start-up"]


def test_table_1_on_eight_gpus_ends_within_a_tenth_of_its_lower_bound():
    plan = plan_sweep("tables=1")
    longest_chain = max(estimate_gpu_seconds(job.lineage) for job in plan.bases)
    lower_bound = max(estimate_gpu_seconds(plan.bases, plan.updates, plan.scores) / 8, longest_chain)
    assert lower_bound <= simulate_plan(plan, 8).wall_seconds <= 1.1 * lower_bound


def test_one_gpu_runs_all_stages_in_sequence():
    plan = plan_sweep("methods=pop", "folds=0")
    result = simulate_plan(plan, 1)
    expected = estimate_gpu_seconds(plan.bases, plan.updates, plan.scores) + 3 * START_SECONDS
    assert result.wall_seconds == pytest.approx(expected)
    assert sum(result.gpu_seconds_by_key.values()) == pytest.approx(expected)


def test_more_gpus_than_jobs_leave_the_longest_chain():
    plan = plan_sweep("methods=bam")
    longest_chain = max(estimate_gpu_seconds(job.lineage) for job in plan.bases)
    assert longest_chain < simulate_plan(plan, 64).wall_seconds < 1.01 * longest_chain


def test_forced_data_parallelism_charges_every_worker():
    plan = plan_sweep("methods=pop", "folds=0")
    result = simulate_plan(plan, 4, ResourceSettings(workers=4))
    eager_seconds = 0.0387 * 50 * VOC_SIZES[0] / 8
    expected = 4 * (eager_seconds + START_SECONDS)
    assert result.gpu_seconds_by_key[plan.bases[0].key] == pytest.approx(expected, rel=1e-3)
