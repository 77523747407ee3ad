"""The flags of horovodrun that `bps run` turns into variables, ignores or refuses."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

from .arguments import seconds

# For each flag: the variable that it sets, and the function that checks its value.
_VARIABLES: dict[str, tuple[str, Callable[[str], object]]] = {
    "--elastic-timeout": ("BYTEPS_START_TIMEOUT", seconds(1)),
    "--gloo-timeout-seconds": ("BYTEPS_TIMEOUT", seconds(1)),
    "--log-level": ("BYTEPS_LOG_LEVEL", str),
    "--stall-check-shutdown-time-seconds": ("BYTEPS_STALL_TIMEOUT", seconds(0)),
    "--stall-check-warning-time-seconds": ("BYTEPS_STALL_WARNING", seconds(0)),
    "--timeline-filename": ("HOROVOD_TIMELINE", os.path.abspath),
}
# These flags choose or tune parts of Horovod that byteps_like does not have.
IGNORED_SWITCHES = """
    --autotune --no-autotune --disable-cache --gloo --mpi --jsrun --verbose --stall-check
    --hierarchical-allgather --no-hierarchical-allgather --hierarchical-allreduce
    --no-hierarchical-allreduce --torus-allreduce --no-torus-allreduce --log-hide-timestamp
    --no-log-hide-timestamp --log-with-timestamp --log-without-timestamp --mpi-threads-disable
    --no-mpi-threads-disable --timeline-mark-cycles --no-timeline-mark-cycles
""".split()  # noqa: SIM905
IGNORED_OPTIONS = """
    --autotune-bayes-opt-max-samples --autotune-gaussian-process-noise --autotune-log-file
    --autotune-steps-per-sample --autotune-warmup-samples --cache-capacity --cycle-time-ms
    --fusion-threshold-mb --num-nccl-streams --thread-affinity
""".split()  # noqa: SIM905
# Ignoring these flags could change what the job does, so each is refused with advice.
_REFUSED = {
    "--binding-args": "Set BYTEPS_VISIBLE_CPU_CORES, or BYTEPS_NUMA_ON=0.",
    "--check-build": "Run `bps doctor`.",
    "--config-file": "Give its settings as flags.",
    "--mpi-args": "There is no mpirun here. Give variables with -x NAME=VALUE.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "flags of horovodrun",
        "Its flags for fusion, tuning, MPI and Gloo are accepted too, and have no effect.",
    ).add_argument
    for flag, (variable, parse) in _VARIABLES.items():
        add(flag, dest=variable, type=parse, metavar="X", help=f"sets {variable}")
    add(
        "--no-stall-check",
        action="store_true",
        help="neither warn of a stall, nor end the job for one",
    )
    add("--tcp", action="store_true", help="sets DMLC_ENABLE_RDMA=0")
    add(*IGNORED_SWITCHES, dest="ignored", action="store_true", help=argparse.SUPPRESS)
    add(*IGNORED_OPTIONS, dest="ignored", help=argparse.SUPPRESS)
    for flag, advice in _REFUSED.items():

        def refuse(_: str, advice: str = advice) -> None:
            raise argparse.ArgumentTypeError(f"it is not supported. {advice}")

        add(flag, dest="ignored", nargs="?", const="", type=refuse, help=argparse.SUPPRESS)


def variables(arguments: argparse.Namespace) -> dict[str, str]:
    """Return the variables that the given flags set."""
    given = {name: getattr(arguments, name) for name, _ in _VARIABLES.values()}
    if arguments.no_stall_check:
        given |= {"BYTEPS_STALL_WARNING": 0, "BYTEPS_STALL_TIMEOUT": 0}
    if arguments.tcp:
        given["DMLC_ENABLE_RDMA"] = 0
    return {name: str(value) for name, value in given.items() if value is not None}
