"""The `bps` command."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys

import byteps_like

# Each is a module here, with add_arguments(), main() and an EPILOG that has an example.
_COMMANDS = {
    "run": "run a job, on this machine or on several",
    "bench": "measure the network through the core",
}


def _parser(chosen: str) -> argparse.ArgumentParser:
    """Only the chosen command's module is loaded, so that each starts quickly."""
    parser = argparse.ArgumentParser(
        prog="bps",
        description="Run, check and measure byteps_like jobs.",
        epilog="example: bps run -np 4 python train.py",
    )
    parser.add_argument("--version", action="version", version=byteps_like.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name == chosen:
            module = importlib.import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.epilog = module.EPILOG
            command.set_defaults(main=module.main)
    return parser


def main() -> int:
    arguments = _parser("".join(sys.argv[1:2])).parse_args()
    try:
        return int(arguments.main(arguments))
    except byteps_like.Error as error:
        print(f"bps: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
