"""The `bps` command, which parses the arguments and runs a subcommand."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys

import byteps_like
from byteps_like._host import network

from .log import logger

# Each is a module in commands/, with add_arguments(), main() and an EPILOG that has an example.
COMMANDS = {
    "run": "run a job, on this machine or on several",
    "doctor": "check this host, or several hosts and their links",
    "plan": "estimate the step time for each number of spare servers",
    "bench": "measure the network's speed as a job would see it",
    "status": "show how a running job is doing, and what holds it up",
    "timeline": "merge a job's recordings into a trace and a report",
}


def _split_command(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[list[str], list[str]]:
    """Split the words into our own arguments and the user's command.

    argparse must not see the user's command, because it would reject a flag there that looks like
    an ambiguous abbreviation of ours.
    """
    actions = parser._actions  # argparse has no public way to list a parser's arguments.
    if not any(action.nargs == argparse.REMAINDER for action in actions):
        return words, []
    # `nargs` is None for a flag that takes one value.
    value_counts = {flag: action.nargs for action in actions for flag in action.option_strings}
    end = 1
    while end < len(words) and words[end].startswith("-") and words[end] != "--":
        count = value_counts.get(words[end], 0)
        end += 1 + (count if isinstance(count, int) else 1)
    ours, rest = words[:end], words[end:]
    return ours, rest[1:] if rest[:1] == ["--"] else rest


def _parse(words: list[str]) -> argparse.Namespace:
    """Parse the arguments. Only the chosen subcommand is imported, so that it starts quickly."""
    parser = argparse.ArgumentParser(
        prog="bps",
        description="Run, check and measure byteps_like jobs.",
        epilog="example: bps run -np 4 python train.py",
    )
    parser.add_argument("--version", action="version", version=byteps_like.__version__)
    users_command: list[str] = []
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if words[:1] == [name]:
            module = importlib.import_module(f"{__package__}.commands.{name}")
            module.add_arguments(command)
            command.epilog = module.EPILOG
            command.set_defaults(main=module.main)
            words, users_command = _split_command(command, words)
    arguments = parser.parse_args(words)
    arguments.command = users_command
    return arguments


def main() -> int:
    """The entry point of `bps`. Returns the exit status."""
    arguments = _parse(sys.argv[1:])
    try:
        with network.explaining_descriptor_limit("The launcher"):
            return int(arguments.main(arguments))
    except byteps_like.Error as error:
        logger.error("%s", error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
