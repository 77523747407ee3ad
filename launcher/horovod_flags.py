"""horovodrun's flags that become variables here, and those that have no effect."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

from .arguments import seconds

# Each flag's variable, and how its value is checked.
_VARIABLES: dict[str, tuple[str, Callable[[str], object]]] = {
    "--elastic-timeout": ("BYTEPS_START_TIMEOUT", seconds(1)),
    "--gloo-timeout-seconds": ("BYTEPS_TIMEOUT", seconds(1)),
    "--log-level": ("BYTEPS_LOG_LEVEL", str),
    "--stall-check-shutdown-time-seconds": ("BYTEPS_STALL_TIMEOUT", seconds(0)),
    "--stall-check-warning-time-seconds": ("BYTEPS_STALL_WARNING", seconds(0)),
    "--timeline-filename": ("HOROVOD_TIMELINE", os.path.abspath),
}
# They choose or tune parts that this design does not have.
IDLE_SWITCHES = """
    --autotune --no-autotune --disable-cache --gloo --mpi --jsrun --verbose --stall-check
    --hierarchical-allgather --no-hierarchical-allgather --hierarchical-allreduce
    --no-hierarchical-allreduce --torus-allreduce --no-torus-allreduce --log-hide-timestamp
    --no-log-hide-timestamp --log-with-timestamp --log-without-timestamp --mpi-threads-disable
    --no-mpi-threads-disable --timeline-mark-cycles --no-timeline-mark-cycles
""".split()  # noqa: SIM905
IDLE_VALUES = """
    --autotune-bayes-opt-max-samples --autotune-gaussian-process-noise --autotune-log-file
    --autotune-steps-per-sample --autotune-warmup-samples --cache-capacity --cycle-time-ms
    --fusion-threshold-mb --num-nccl-streams --thread-affinity
""".split()  # noqa: SIM905
# Dropping these in silence could change what the job does.
_REFUSED = {
    "--binding-args": "Set BYTEPS_VISIBLE_CPU_CORES, or BYTEPS_NUMA_ON=0.",
    "--check-build": "Run `bps doctor`.",
    "--config-file": "Give its settings as flags.",
    "--mpi-args": "There is no mpirun here. Give variables with -x NAME=VALUE.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "horovodrun's", "Its flags for fusion, tuning, MPI and Gloo are accepted, with no effect."
    ).add_argument
    for flag, (variable, parse) in _VARIABLES.items():
        add(flag, dest=variable, type=parse, metavar="X", help=f"sets {variable}")
    add("--no-stall-check", action="store_true", help="never warn of a stall, nor end at one")
    add("--tcp", action="store_true", help="sets DMLC_ENABLE_RDMA=0")
    add(*IDLE_SWITCHES, dest="idle", action="store_true", help=argparse.SUPPRESS)
    add(*IDLE_VALUES, dest="idle", help=argparse.SUPPRESS)
    for flag, advice in _REFUSED.items():

        def refuse(_: str, advice: str = advice) -> None:
            raise argparse.ArgumentTypeError(f"it is not supported. {advice}")

        add(flag, dest="idle", nargs="?", const="", type=refuse, help=argparse.SUPPRESS)


def variables(arguments: argparse.Namespace) -> dict[str, str]:
    given = {name: getattr(arguments, name) for name, _ in _VARIABLES.values()}
    if arguments.no_stall_check:
        given |= {"BYTEPS_STALL_WARNING": 0, "BYTEPS_STALL_TIMEOUT": 0}
    if arguments.tcp:
        given["DMLC_ENABLE_RDMA"] = 0
    return {name: str(value) for name, value in given.items() if value is not None}
