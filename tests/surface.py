"""Prints the public names of some modules, with their parameters. "bps" is flags and variables.

test_surface.py compares that with surface.txt.
"""

import argparse
import importlib
import inspect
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


def names(module):
    for name in importlib.import_module(module).__all__:
        value = getattr(sys.modules[module], name)
        is_called = inspect.isroutine(value) or inspect.isclass(value)
        is_own = is_ours(value.__init__ if inspect.isclass(value) else value)
        line = f"{module}.{name}" + (f"({parameters(value)})" if is_called and is_own else "")
        bases = filter(is_ours, value.__mro__) if inspect.isclass(value) else ()
        members = sorted({each for base in bases for each in vars(base) if each[0] != "_"})
        yield " ".join([line, *(f".{member}" for member in members)])


def flags_and_variables():
    from byteps_like._launcher import cli

    from byteps_like import _settings

    for command in cli.COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"byteps_like._launcher.{command}").add_arguments(parser)
        yield from (
            f"bps {command} {flag}" for each in parser._actions for flag in each.option_strings
        )
    for name in (*_settings.VARIABLES.values(), *_settings.ALIASES):
        if not name.startswith("_"):
            yield f"${name}"


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        for line in flags_and_variables() if wanted == "bps" else names(wanted):
            print(">", line)
