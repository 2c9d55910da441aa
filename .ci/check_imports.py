"""Checks the syntax of all Python source, and imports every module that needs no extra."""

import importlib
import pkgutil
import platform
from collections.abc import Iterator
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
SOURCE_DIRECTORIES = ("python", "tests", "benches", "examples")
OPTIONAL_DEPENDENCIES = {"cupy", "distributed", "matplotlib", "sklearn"}


def compile_sources() -> int:
    """Compiles each source file in memory, and returns the file count."""
    paths = [path for name in SOURCE_DIRECTORIES for path in (REPOSITORY_ROOT / name).rglob("*.py")]
    for path in paths:
        compile(path.read_bytes(), path, "exec")
    return len(paths)


def is_missing_extra(error: BaseException | None) -> bool:
    """Whether `error` or one of its causes reports a missing optional dependency."""
    if isinstance(error, ModuleNotFoundError):
        return (error.name or "").partition(".")[0] in OPTIONAL_DEPENDENCIES
    return error is not None and is_missing_extra(error.__cause__)


def import_modules(module_name: str) -> Iterator[str]:
    """Imports `module_name` and its submodules recursively, and yields each imported name."""
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        if module_name == "storm_fast" or not is_missing_extra(error):
            raise
        print(f"skipped {module_name}: {error}")
        return
    yield module_name
    for submodule in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if submodule.name != "__main__":
            yield from import_modules(f"{module_name}.{submodule.name}")


if __name__ == "__main__":
    file_count = compile_sources()
    module_count = len(list(import_modules("storm_fast")))
    version = platform.python_version()
    print(f"Python {version}: compiled {file_count} files, imported {module_count} modules")
