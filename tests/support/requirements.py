"""Reads tests/requirements.ini, which says what ./dev installs for each test file.

    requirements.py for-tests [PYTEST_ARGUMENT...]    the requirements of the selected tests
    requirements.py apt REQUIREMENT...                their Debian packages
    requirements.py pip REQUIREMENT...                the arguments of their `pip install`

This runs before anything is installed, so it imports only the standard library.
"""

from __future__ import annotations

import ast
import configparser
import functools
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
IS_X86 = platform.machine() == "x86_64"
TABLE = configparser.ConfigParser(
    defaults={
        "tensorflow": "tensorflow-cpu" if IS_X86 else "tensorflow",
        "other_processor": "aarch64" if IS_X86 else "x86-64",
    },
    interpolation=configparser.ExtendedInterpolation(),
)
TABLE.read(TESTS / "requirements.ini")

# An import statement, also inside a string that a test runs with `python -c`.
_IMPORT = re.compile(r"\bfrom ([\w.]+) import\b|\bimport ((?:[\w.]+(?: as \w+)?, )*[\w.]+)")
# After these options of pytest comes a path that does not select tests.
_EXCLUDING_OPTIONS = ("--ignore", "--ignore-glob", "--deselect")


def values(key: str, requirements: Iterable[str]) -> list[str]:
    """Returns the words that these sections have under `key`."""
    return sorted({word for name in requirements for word in TABLE[name].get(key, "").split()})


@functools.cache
def names_in(file: Path) -> set[str]:
    """Returns the variables, parameters, attributes and whole strings of a Python file."""
    found = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Name):
            found.add(node.id)
        elif isinstance(node, ast.arg):
            found.add(node.arg)
        elif isinstance(node, ast.Attribute):
            found.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.add(node.value)
    return found


@functools.cache
def _imports_in(file: Path) -> set[str]:
    return {
        clause.split()[0]
        for source, clauses in _IMPORT.findall(file.read_text())
        for clause in (source or clauses).split(", ")
    }


def _imports_reached_from(test_file: Path) -> set[str]:
    """Returns the imports of a test file, of its support modules and of its scripts."""
    files = [test_file]
    for file in files:  # The list grows while the loop runs.
        wanted = {f"{module}.py" for module in _imports_in(file)} | names_in(file)
        nearby = [*file.parent.glob("*.py"), *TESTS.glob("support/*.py")]
        files += {path for path in nearby if path.name in wanted and path not in files}
    return {module for file in files for module in _imports_in(file)}


@functools.cache
def requirements_of(test_file: Path) -> set[str]:
    """Returns the sections of the table that match a test file."""
    imports = [f"{module}." for module in _imports_reached_from(test_file)]

    def matches(section: str) -> bool:
        packages = tuple(f"{package}." for package in values("imports", [section]))
        return (
            any(module.startswith(packages) for module in imports)
            or not names_in(test_file).isdisjoint(values("names", [section]))
            or any(test_file.is_relative_to(TESTS / path) for path in values("tests", [section]))
        )

    return set(filter(matches, TABLE.sections()))


def selected_files(pytest_arguments: Sequence[str]) -> list[Path]:
    """Returns the test files that pytest collects with these arguments."""
    paths = [
        Path(argument.partition("::")[0]).resolve()
        for previous, argument in zip(["", *pytest_arguments], pytest_arguments, strict=False)
        if previous not in _EXCLUDING_OPTIONS
    ]
    paths = [path for path in paths if path.is_relative_to(TESTS) and path.exists()] or [TESTS]
    files = [path for path in paths if path.suffix == ".py"]
    return files + [file for path in paths for file in path.rglob("test_*.py")]


def main(question: str, *arguments: str) -> list[str]:
    """Returns the answer to one of the three questions at the top of this file."""
    if question == "for-tests":
        return sorted({"pytest"}.union(*map(requirements_of, selected_files(arguments))))
    if question == "apt":
        return values("apt", arguments)
    extras = ",".join(values("extras", arguments))
    return [*values("pip", arguments), f"--editable=.[{extras}]" if extras else "--editable=."]


if __name__ == "__main__":
    print(*main(*sys.argv[1:]))
