"""The `bps` command."""

from __future__ import annotations

import argparse
import signal
import sys

import byteps_like

from . import bench, run


def main() -> int:
    parser = argparse.ArgumentParser(prog="bps", description="Run and measure byteps_like jobs.")
    parser.add_argument("--version", action="version", version=byteps_like.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module, summary, epilog in (
        ("run", run, "run a job of several ranks on this machine", None),
        ("bench", bench, "measure the network through the core", bench.EPILOG),
    ):
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    arguments = parser.parse_args()
    try:
        return int(arguments.main(arguments))
    except byteps_like.Error as error:
        print(f"bps: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
