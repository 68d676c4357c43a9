"""Selects validation images for a dataset without a validation split."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping

_HOLDOUT_FRACTION = 0.2
_MAX_HOLDOUT_COUNT = 500


def choose_holdout(classes_by_image: Mapping[str, Collection[Hashable]]) -> list[str]:
    """Returns about a fifth of the image names, determined only by `classes_by_image`.

    No class loses its last training image, unless every image is the last of some class: then the result is
    the image that removes the fewest classes. Roboflow's augmented copies, named ORIGINAL.rf.HASH, stay in
    one split, so a single original gives an empty result.
    """
    names_by_original = defaultdict(list)
    for name in classes_by_image:
        names_by_original[name.partition(".rf.")[0]].append(name)
    originals = sorted(
        names_by_original, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest()
    )
    training_counts = Counter(label for labels in classes_by_image.values() for label in labels)

    def count_labels(original: str) -> Counter[Hashable]:
        return Counter(label for name in names_by_original[original] for label in classes_by_image[name])

    def count_lost_classes(original: str) -> int:
        return sum(training_counts[label] == count for label, count in count_labels(original).items())

    target_count = min(max(round(_HOLDOUT_FRACTION * len(classes_by_image)), 1), _MAX_HOLDOUT_COUNT)
    holdout: list[str] = []
    for original in originals:
        empties_training = len(holdout) + len(names_by_original[original]) == len(classes_by_image)
        if len(holdout) < target_count and not empties_training and not count_lost_classes(original):
            training_counts -= count_labels(original)
            holdout += names_by_original[original]
    if not holdout and len(originals) > 1:
        holdout = names_by_original[min(originals, key=count_lost_classes)]
    return sorted(holdout)
