"""An external method's code as a value, which keys can digest and workers can import."""

import ast
import builtins
import hashlib
import importlib.util
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

MAX_SOURCE_BYTES = 20_000_000
_PACKAGE_PREFIX = "popseg_method_"
_SHARED_PACKAGES = {"orchestrator", "popseg_models", "popseg_datasets", *sys.stdlib_module_names}


class MethodError(Exception):
    """An external method cannot be loaded. The message names the file and the cause."""


class SourceFile(NamedTuple):
    module: str
    path: str
    content: bytes


@dataclass(frozen=True)
class MethodSource:
    name: str
    files: tuple[SourceFile, ...]
    """The method's module, and then the local modules that it may import."""

    @cached_property
    def digest(self) -> str:
        """Covers the code, but neither the directory nor the method's name."""
        parts = [self.files[0].content, *((file.module, file.content) for file in self.files[1:])]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def read_method_file(path: Path) -> MethodSource:
    """Reads `path` and, recursively, the modules and packages beside it that it imports."""
    files, visited = [_read_file(path.stem, path)], {path.stem, *_SHARED_PACKAGES}
    for file in files:  # The list grows during the loop.
        for name in sorted(set(_list_imports(file)) - visited):
            visited.add(name)
            files += _read_module_or_package(path.parent, name)
        _check_size(files)
    return MethodSource(path.stem, tuple(files))


def read_entry_point(entry_point: EntryPoint) -> MethodSource:
    """Reads the module that `entry_point` names, with the rest of its top-level package."""
    package = entry_point.module.partition(".")[0]
    spec, files = importlib.util.find_spec(package), []
    if spec and spec.origin:
        files = _read_module_or_package(
            Path(spec.origin).parents[bool(spec.submodule_search_locations)], package
        )
    if not any(file.module == entry_point.module for file in files):
        raise MethodError(f"the entry point {entry_point.name} names no Python file: {entry_point.value}")
    _check_size(files)
    return MethodSource(entry_point.name, tuple(sorted(files, key=lambda f: f.module != entry_point.module)))


def _read_file(module: str, path: Path) -> SourceFile:
    try:
        with path.open("rb") as stream:
            return SourceFile(module, str(path), stream.read(MAX_SOURCE_BYTES + 1))
    except OSError as error:
        raise MethodError(f"cannot read {path} ({error.strerror})") from error


def _check_size(files: list[SourceFile]) -> None:
    if sum(len(file.content) for file in files) > MAX_SOURCE_BYTES:
        raise MethodError(f"{files[0].path} and its local imports exceed {MAX_SOURCE_BYTES:,} bytes")


def _read_module_or_package(directory: Path, name: str) -> list[SourceFile]:
    is_package = (directory / name / "__init__.py").exists()
    paths = sorted((directory / name).rglob("*.py") if is_package else directory.glob(f"{name}.py"))
    modules = (".".join(path.relative_to(directory).with_suffix("").parts) for path in paths)
    return [_read_file(m.removesuffix(".__init__"), path) for m, path in zip(modules, paths, strict=True)]


def _list_imports(file: SourceFile) -> Iterator[str]:
    """Yields the top-level names of the absolute imports. A syntax error is reported on import."""
    try:
        tree = ast.parse(file.content)
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


class _SourceImporter(MetaPathFinder, Loader):
    """Serves a source's files from memory as one package, so that two sources may use the same names."""

    def __init__(self, source: MethodSource) -> None:
        self.package = _PACKAGE_PREFIX + hashlib.sha256(repr(source).encode()).hexdigest()[:16]
        self._files = {f"{self.package}.{file.module}": file for file in source.files}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if file := self._files.get(name):
            directories = [str(Path(file.path).parent)] if file.path.endswith("__init__.py") else None
            return importlib.util.spec_from_file_location(
                name, file.path, loader=self, submodule_search_locations=directories
            )
        is_namespace = any(module.startswith(f"{name}.") for module in self._files)
        return ModuleSpec(name, None, is_package=True) if is_namespace else None

    def exec_module(self, module: ModuleType) -> None:
        file = self._files[module.__name__]
        code = compile(file.content, file.path, "exec", dont_inherit=True)
        # Tracebacks then show these lines on a node that does not have the file.
        lines = importlib.util.decode_source(file.content).splitlines(keepends=True)
        linecache.cache[file.path] = (len(file.content), None, lines, file.path)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import_module}
        exec(code, vars(module))

    def _import_module(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top_level = f"{self.package}.{name.partition('.')[0]}"
        if level or top_level not in self._files:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[top_level]


def import_source(source: MethodSource) -> ModuleType:
    """Executes the content that was read, whatever the files hold now."""
    importer = _SourceImporter(source)
    sys.meta_path.insert(0, importer)
    return importlib.import_module(f"{importer.package}.{source.files[0].module}")


def locate_external_error(error: BaseException) -> str | None:
    """Returns `FILE, line N` of the innermost frame of `error` that is in an external method."""
    location, entry = None, error.__traceback__
    while entry:
        if entry.tb_frame.f_globals.get("__name__", "").startswith(_PACKAGE_PREFIX):
            location = f"{entry.tb_frame.f_code.co_filename}, line {entry.tb_lineno}"
        entry = entry.tb_next
    return f"{error.filename}, line {error.lineno}" if isinstance(error, SyntaxError) else location
