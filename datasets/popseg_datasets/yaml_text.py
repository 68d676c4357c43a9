"""Parses user-written YAML, with limits on size and nesting."""

import re
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 50_000
"""The maximum value count after alias expansion. The expanded text must also fit in `MAX_BYTES`."""

GROUPED_NUMBER = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
"""Matches numbers such as 10.000, ten thousand in many locales. They stay strings for the caller to check."""

_COMMENTED_COLOUR = re.compile(r"(#[0-9a-fA-F]{6})\b(\s*:)?")


def _build_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _TextLoader(yaml.BaseLoader):
    """Enforces the limits while composing nodes, and rejects text that YAML would silently misread."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth = self._max_depth = self._value_count = self._character_count = 0
        self._anchor_sizes: dict[str, tuple[int, int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()
        previous_totals = (self._max_depth, self._value_count, self._character_count)
        is_alias = isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor in self.anchors and event.anchor not in self._anchor_sizes:
            raise _build_error(f"the alias *{event.anchor:.40} is inside its own anchor", event.start_mark)
        size = self._anchor_sizes.get(event.anchor) if is_alias else None
        height, value_count, character_count = size or (1, 1, len(getattr(event, "value", "")))
        self._max_depth = self._depth + height
        self._value_count += value_count
        self._character_count += character_count
        if self._max_depth > MAX_DEPTH:
            raise _build_error(f"it is nested deeper than the limit of {MAX_DEPTH} levels", event.start_mark)
        if self._value_count > MAX_VALUES or self._character_count > MAX_BYTES:
            problem = f"with aliases expanded, it is over the limit of {MAX_VALUES:,} values or 1 MB"
            raise _build_error(problem, event.start_mark)
        if isinstance(event, yaml.ScalarEvent) and event.style is None:
            self._check_plain_scalar(event)

        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor and not is_alias:
            self._anchor_sizes[event.anchor] = (
                self._max_depth - self._depth,
                self._value_count - previous_totals[1],
                self._character_count - previous_totals[2],
            )
        self._max_depth = max(self._max_depth, previous_totals[0])
        return node

    def _check_plain_scalar(self, event: Any) -> None:
        start, end = event.start_mark.pointer, event.end_mark.pointer
        remainder = self.buffer[end : end + 80].splitlines()[0].rstrip("\0 \t")
        is_text = re.search(r"[^\W\d_]{2}", event.value) and event.value not in ("true", "false", "null")
        comment_pattern = r"[ \t]+(#[^\s#].*)" if not event.value else r" (#\d{1,5})" if is_text else None
        if comment_pattern and (match := re.fullmatch(comment_pattern, remainder)):
            problem = f"{match[1]!r:.40} is read as a comment. Put values with # and colours in quotes"
            raise _build_error(problem, event.end_mark)
        if re.fullmatch(r"0\d+", event.value) and re.fullmatch(
            r"\d,", self.buffer[max(start - 2, 0) : start]
        ):
            problem = f"the comma before {event.value:.20} splits a number. Write it as 0.001 or 1000"
            raise _build_error(problem, event.start_mark)

    def scan_to_next_token(self) -> None:
        """Skips white space and comments. Raises an error for a comment that is an unquoted colour."""
        start, mark = self.pointer, self.get_mark()
        super().scan_to_next_token()
        previous = self.buffer[max(start - 80, 0) : start].rstrip(" \t")[-1:]
        for offset, line in enumerate(self.buffer[start : self.pointer].splitlines()):
            starts_line = offset or previous in "\r\n"
            if (match := _COMMENTED_COLOUR.match(line.strip())) and (
                match[2] if starts_line else previous in "-,[{"
            ):
                mark.line += offset
                raise _build_error(f"{match[1]} is read as a comment. Put colours in quotes", mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Raises an error for a duplicate key, of which PyYAML would keep the last value."""
        seen_keys = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _build_error("a key is a list or a mapping", key.start_mark)
            if key.value in seen_keys:
                raise _build_error(f"{key.value!r:.60} is given twice", key.start_mark)
            seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


class _TypedLoader(_TextLoader, yaml.constructor.SafeConstructor, yaml.resolver.Resolver):
    """`yaml.SafeLoader`, with the same checks."""


def _construct_text(loader: _TypedLoader, node: Any) -> str:
    return str(node.value)


def _construct_integer(loader: _TypedLoader, node: Any) -> int | str:
    """Parses decimal digits only, so that 010 is ten. Other integer forms stay strings."""
    return int(node.value) if node.value.isdecimal() and len(node.value) < 100 else str(node.value)


def _construct_float(loader: _TypedLoader, node: Any) -> float | str:
    """Parses a float. Base-60 forms such as 1:30.5, and `GROUPED_NUMBER`, stay strings."""
    is_ambiguous = GROUPED_NUMBER.fullmatch(node.value) or ":" in node.value
    return str(node.value) if is_ambiguous else loader.construct_yaml_float(node)


_TypedLoader.add_constructor("tag:yaml.org,2002:int", _construct_integer)
_TypedLoader.add_constructor("tag:yaml.org,2002:float", _construct_float)
_TypedLoader.add_constructor("tag:yaml.org,2002:timestamp", _construct_text)


def _suggest_remedy(error: yaml.MarkedYAMLError) -> str:
    """Returns the remedy for `error`, naming any tabs or non-breaking spaces that caused it."""
    if "'\\t'" in str(error.problem):
        return "Replace tabs by spaces"
    if error.problem_mark and re.search(":\u00a0|\n *\u00a0", error.problem_mark.buffer or ""):
        return "Replace the file's non-breaking spaces by ordinary ones"
    return "Correct the YAML"


def parse_yaml(text: str | bytes, origin: object, error_type: type[Exception], *, typed: bool) -> Any:
    """Returns the document in `text`. Raises `error_type`, naming `origin`, if it is invalid.

    Unless `typed`, every scalar stays a string, so that a class may be named `no` or `1`.
    """
    if len(text) > MAX_BYTES:
        raise error_type(f"{origin} is over 1 MB, too large for this kind of file. Check the path.")
    try:
        return yaml.load(text, _TypedLoader if typed else _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise error_type(f"{origin}{line}: {error.problem}. {_suggest_remedy(error)}.") from error
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise error_type(f"{origin}: {str(error).splitlines()[0]}. Save it as UTF-8 YAML.") from error


def read_yaml(file: Path, error_type: type[Exception], *, typed: bool) -> Any:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise error_type(f"Cannot read {file} ({error.strerror}). Check the path.") from error
    return parse_yaml(content, file, error_type, typed=typed)
