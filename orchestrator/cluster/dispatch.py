"""Ray actors that assign jobs to workers and lock them. They run on the driver's node."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence


class DispatchActor:
    """Assigns a batch of jobs to each Tune trial, preferring one whose feature cache is on its node."""

    def __init__(self, cache_keys: Sequence[str]) -> None:
        """`cache_keys` contains the feature cache key of each batch."""
        self._unassigned_batches = dict(enumerate(cache_keys))
        self._batch_by_trial: dict[int, int] = {}
        self._nodes_by_cache: dict[str, set[str]] = defaultdict(set)

    def claim_batch(self, trial_index: int, node_id: str, node_cache_keys: Collection[str]) -> int:
        """Returns the index of the batch for `trial_index`. A restarted trial gets the same batch."""
        if trial_index not in self._batch_by_trial:
            for cache_key in node_cache_keys:
                self._nodes_by_cache[cache_key].add(node_id)
            unassigned_counts = Counter(self._unassigned_batches.values())

            def compute_priority(cache_key: str) -> tuple[bool, int, int]:
                node_ids = self._nodes_by_cache[cache_key]
                return node_id in node_ids, -len(node_ids), unassigned_counts[cache_key]

            selected_key = max(unassigned_counts, key=compute_priority)
            self._nodes_by_cache[selected_key].add(node_id)
            batch_index = next(
                index for index, key in self._unassigned_batches.items() if key == selected_key
            )
            self._batch_by_trial[trial_index] = batch_index
            del self._unassigned_batches[batch_index]
        return self._batch_by_trial[trial_index]


class JobLockActor:
    """Prevents two candidates of a search from running the same job concurrently."""

    def __init__(self) -> None:
        self._owner_by_key: dict[str, str] = {}

    def try_acquire(self, job_key: str, owner_id: str) -> bool:
        return self._owner_by_key.setdefault(job_key, owner_id) == owner_id

    def release_locks(self, owner_id: str) -> None:
        self._owner_by_key = {key: owner for key, owner in self._owner_by_key.items() if owner != owner_id}
