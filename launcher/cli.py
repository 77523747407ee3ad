"""The `bps` command."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys

import byteps_like

# Each is a module here, with add_arguments(), main() and an EPILOG that has an example.
COMMANDS = {
    "run": "run a job, on this machine or on several",
    "doctor": "check this host, or several and their links",
    "plan": "estimate the step time for each number of spare servers",
    "bench": "measure the network through the core",
    "status": "show how a running job is doing, and what holds it up",
    "timeline": "merge a job's recordings into a trace and a report",
}


def _split_command(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[list[str], list[str]]:
    """Our flags, and the user's command. argparse would also take an interest in that one's."""
    actions = parser._actions
    if not any(action.nargs == argparse.REMAINDER for action in actions):
        return words, []
    values = {flag: action.nargs for action in actions for flag in action.option_strings}
    end = 1
    while end < len(words) and words[end].startswith("-") and words[end] != "--":
        wanted = values.get(words[end], 0)
        end += 1 + (wanted if isinstance(wanted, int) else 1)
    return words[:end], words[end + (words[end : end + 1] == ["--"]) :]


def _parse(words: list[str]) -> argparse.Namespace:
    """Only the chosen command's module is loaded, so that each starts quickly."""
    parser = argparse.ArgumentParser(
        prog="bps",
        description="Run, check and measure byteps_like jobs.",
        epilog="example: bps run -np 4 python train.py",
    )
    parser.add_argument("--version", action="version", version=byteps_like.__version__)
    users: list[str] = []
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
            module = importlib.import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.epilog = module.EPILOG
            command.set_defaults(main=module.main)
            words, users = _split_command(command, words)
    arguments = parser.parse_args(words)
    arguments.command = users
    return arguments


def main() -> int:
    arguments = _parse(sys.argv[1:])
    try:
        return int(arguments.main(arguments))
    except byteps_like.Error as error:
        print(f"bps: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
