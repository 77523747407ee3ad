"""Prints the public names of some modules, with their parameters. "bps" is flags and variables.

test_surface.py compares that with surface.txt.
"""

import argparse
import importlib
import inspect
import re
import sys

from byteps_like.compat._aliases import _MODULES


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


def names(module, label):
    for name in importlib.import_module(module).__all__:
        value = getattr(sys.modules[module], name)
        is_called = inspect.isroutine(value) or inspect.isclass(value)
        is_own = is_ours(value.__init__ if inspect.isclass(value) else value)
        line = f"{label}.{name}" + (f"({parameters(value)})" if is_called and is_own else "")
        bases = filter(is_ours, value.__mro__) if inspect.isclass(value) else ()
        members = sorted({each for base in bases for each in vars(base) if each[0] != "_"})
        yield " ".join([line, *(f".{member}" for member in members)])


def names_and_aliases(module):
    """One that serves only Horovod's scripts goes by its first alias."""
    aliases = [alias for alias, target in _MODULES.items() if target == module]
    label = aliases.pop(0) if ".compat." in module else module
    yield from names(module, label)
    yield from (f"{alias} is {label}" for alias in aliases)


def flags_and_variables():
    from byteps_like._launcher import cli

    from byteps_like import _settings
    from byteps_like._bench import keys

    for command in cli.COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"byteps_like._launcher.{command}").add_arguments(parser)
        yield from (
            f"bps {command} {flag}" for each in parser._actions for flag in each.option_strings
        )
    of_bench = re.findall(r'variable\("(\w+)"', inspect.getsource(keys))
    for name in (*_settings.VARIABLES.values(), *_settings.ALIASES, *of_bench):
        if not name.startswith("_"):
            yield f"${name}"


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        for line in flags_and_variables() if wanted == "bps" else names_and_aliases(wanted):
            print(">", line)
