"""Matching images with their label files by name."""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

_MASK_WORD = (
    r"(?:masks?|seg|segmentation|labels?|gt|ground_?truth|annotations?|anno?|lab|manual1|1stHO|pixels\d)"
)
MASK_SUFFIX = re.compile(rf"[-_. ]{_MASK_WORD}$", re.IGNORECASE)
MASK_PREFIX = re.compile(rf"(?:^|(?<=/)){_MASK_WORD}[-_. ](?=[^/]*$)", re.IGNORECASE)
_PREFIX = re.compile(rf"(?:images?|img|photos?|{_MASK_WORD})(?:[-_. ]|(?=\d))", re.IGNORECASE)
_AFFIX_CANDIDATE_COUNT, _MAX_PATTERN_COUNT = 8, 4

type Affix = tuple[str, str]
"""A prefix and a suffix of a file's stem."""


class AmbiguousSuffixError(Exception):
    """Raised if two mask suffixes match the same images. `args` contains both suffixes."""


def get_sample_name(file: Path, directory: Path) -> str:
    """Returns the relative path without its extension, in NFC, since macOS decomposes accents."""
    return unicodedata.normalize("NFC", file.relative_to(directory).with_suffix("").as_posix())


def match_names(image_names: Collection[str], mask_names: Collection[str]) -> dict[str, str]:
    """Returns each image's mask: of equal name, or else equal but for case and a common prefix or suffix."""
    matches = {name: name for name in image_names if name in mask_names}
    for _ in range(_MAX_PATTERN_COUNT):
        used_masks = set(matches.values())
        images = [name for name in image_names if name not in matches]
        masks = [name for name in mask_names if name not in used_masks]
        new_matches = _match_by_best_affixes(images, masks)
        if matches and len(new_matches) == 1:
            # One match does not establish a pattern: the two files may be unrelated.
            new_matches = {
                image: mask
                for image, mask in new_matches.items()
                if MASK_SUFFIX.search(mask) or mask.casefold() == image.casefold()
            }
        if not new_matches:
            break
        matches |= new_matches
    return matches


def _match_by_best_affixes(images: Sequence[str], masks: Sequence[str]) -> dict[str, str]:
    image_keys = [_strip_affix(images, affix) for affix in _list_affixes(images)]
    mask_keys = [(affix[1], _strip_affix(masks, affix)) for affix in _list_affixes(masks)]
    best_matches: dict[str, str] = {}
    best_suffix, ambiguous_suffix = "", None
    for images_by_key, (suffix, masks_by_key) in itertools.product(image_keys, mask_keys):
        matches = {image: masks_by_key[key] for key, image in images_by_key.items() if key in masks_by_key}
        if len(matches) > len(best_matches):
            best_matches, best_suffix, ambiguous_suffix = matches, suffix, None
        elif matches.keys() == best_matches.keys() and matches != best_matches and suffix != best_suffix:
            ambiguous_suffix = suffix
    if ambiguous_suffix is not None:
        raise AmbiguousSuffixError(best_suffix, ambiguous_suffix)
    return best_matches


def _list_affixes(names: Sequence[str]) -> list[Affix]:
    """Returns no affix, then the most frequent ones. A suffix starts with a separator and a non-number."""
    prefixes: Counter[str] = Counter()
    suffixes: Counter[str] = Counter()
    for stem in (name.rpartition("/")[2] for name in names):
        prefixes.update(match[0] for match in [_PREFIX.match(stem)] if match)
        starts = [match.start() for match in re.finditer(r"[-_. ](?=\d*[^\W\d_])", stem)]
        suffixes.update(stem[start:] for start in reversed(starts[-3:]))
    common_affixes = [
        ["", *(affix for affix, _ in counter.most_common(limit))]
        for counter, limit in ((prefixes, 1), (suffixes, _AFFIX_CANDIDATE_COUNT))
    ]
    return list(itertools.product(common_affixes[0], common_affixes[1]))


def _strip_affix(names: Iterable[str], affix: Affix) -> dict[str, str]:
    """Returns the `names` that have `affix`, keyed by the remainder. Names with equal keys are omitted."""
    groups = defaultdict(list)
    for name in names:
        directory, _, stem = name.rpartition("/")
        if stem.startswith(affix[0]) and stem.endswith(affix[1]):
            groups[f"{directory}/{stem.removeprefix(affix[0]).removesuffix(affix[1])}".casefold()].append(
                name
            )
    return {key: group[0] for key, group in groups.items() if len(group) == 1}


class ImageLookup:
    """Finds the image that an annotation file names, whose path may be relative to an unknown directory."""

    def __init__(self, images: Iterable[Path], directory: Path) -> None:
        self._by_path: dict[str, list[Path]] = defaultdict(list)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_base_name: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            name = get_sample_name(image, directory)
            self._by_path[name + image.suffix].append(image)
            self._by_stem[name.casefold()].append(image)
            self._by_base_name[name.rpartition("/")[2] + image.suffix].append(image)

    def find_image(self, file_name: str) -> Path | None:
        """Returns the image that `file_name` matches, or None if there is no unique match."""
        for text in dict.fromkeys([file_name, unquote(file_name)]):
            components = unicodedata.normalize("NFC", text).split("/")[-32:]
            paths = ["/".join(components[start:]) for start in range(len(components))]
            candidates = itertools.chain(
                (self._by_path.get(path) for path in paths),
                (self._by_stem.get(path.rpartition(".")[0].casefold()) for path in paths),
                (self._by_stem.get(path.casefold()) for path in paths),
                [self._by_base_name.get(text) if len(components) == 1 else None],
            )
            if matches := next(filter(None, candidates), None):
                return matches[0] if len(matches) == 1 else None
        return None
