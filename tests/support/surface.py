"""Prints the public names of some modules, with their parameters, for test_surface.py.

The module "bps" stands for the commands' flags and the environment variables. One of BytePS or
Horovod gets a single line, with its names alone.
"""

import argparse
import importlib
import inspect
import os
import re
import sys


def parameters(function):
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return "..."
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return ", ".join(
        stars.get(each.kind, "") + each.name + "=" * (each.default is not each.empty)
        for each in listed
        if each.name != "self"
    )


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("byteps_like")


def names(module_name):
    """A line for each name, and for each public member of a class."""
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        is_called = inspect.isroutine(value) or inspect.isclass(value)
        if is_called and is_ours(value) and not inspect.getdoc(value):
            sys.exit(f"{module_name}.{name} has no docstring.")
        is_own = is_ours(value.__init__ if inspect.isclass(value) else value)
        line = f"{module_name}.{name}" + (f"({parameters(value)})" if is_called and is_own else "")
        bases = filter(is_ours, value.__mro__) if inspect.isclass(value) else ()
        members = sorted({each for base in bases for each in vars(base) if each[0] != "_"})
        yield line
        yield from (f"{module_name}.{name}.{member}" for member in members)


def borrowed_names(alias):
    from byteps_like.compat._aliases import _MODULES

    yield " ".join([f"{alias}:", *sorted(importlib.import_module(_MODULES[alias]).__all__)])


def lines_of(wanted):
    if wanted == "bps":
        return flags_and_variables()
    return names(wanted) if wanted.startswith("byteps_like") else borrowed_names(wanted)


def flags_and_variables():
    from byteps_like._launcher import cli
    from byteps_like._launcher.bench import keys

    from byteps_like._config import settings

    for command in cli.COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"byteps_like._launcher.commands.{command}").add_arguments(parser)
        yield from (
            f"bps {command} {flag}" for each in parser._actions for flag in each.option_strings
        )
    of_bench = re.findall(r'variable\("(\w+)"', inspect.getsource(keys))
    for name in (*settings.VARIABLES.values(), *settings.ALIASES, *of_bench):
        if not name.startswith("_"):
            yield f"${name}"


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        for line in lines_of(wanted):
            os.write(1, f"> {line}\n".encode())  # One write, which no framework's log can cut.
