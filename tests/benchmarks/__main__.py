"""Runs byteps_like and its peers in turn on netlab hosts, and compares them with the targets.

Needs root. The exit status is 1 if a target is missed. See docs/performance.md.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))

import adaptation
import frameworks
import launching
import psutil
import rdma
import recovery
import resources
import scaling
import sending_less
import speed
import timelines
import training

SECTIONS = {
    section.__name__: section
    for section in (
        speed.targets,
        training.pytorch,
        training.cross_barrier,
        training.wrapper,
        frameworks.tensorflow,
        frameworks.plugins,
        sending_less.zeros,
        sending_less.rows,
        sending_less.compression,
        sending_less.accuracy,
        sending_less.asynchronous,
        speed.push_and_pull,
        speed.limit,
        speed.sizes,
        adaptation.slow_spares,
        adaptation.urgent,
        recovery.lost_servers,
        recovery.lost_workers,
        launching.start,
        launching.server_start,
        launching.threads,
        launching.plan,
        resources.cpu,
        resources.memory,
        scaling.hosts,
        scaling.tensors,
        scaling.names,
        timelines.timeline,
        rdma.rdma_speed,
        rdma.rdma_work,
    )
}


def main():
    parser = argparse.ArgumentParser(prog="python tests/benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)} [all]")
    parser.add_argument("--horovod", type=Path, metavar="DIR", help="a conda environment with it")
    parser.add_argument("--horovod-tensorflow", type=Path, metavar="DIR", help="another such")
    parser.add_argument("--write", action="store_true", help="update the manual")
    options = parser.parse_args()
    names = options.sections or list(SECTIONS)
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(sorted(unknown))}")
    if os.geteuid() != 0:
        parser.error("netlab needs root")
    programs = ["ip", "tc", "iperf3", *["mpirun.openmpi"] * ("targets" in names)]
    programs += ["ib_write_bw", "fi_pingpong"] * ("rdma_speed" in names)
    if missing := [program for program in programs if not shutil.which(program)]:
        parser.error(f"these programs are missing: {', '.join(missing)}")
    for name, flag in (("targets", "horovod"), ("tensorflow", "horovod-tensorflow")):
        prefix = getattr(options, flag.replace("-", "_"))
        if name in names and not (prefix and (prefix / "bin/mpiexec").exists()):
            parser.error(f"the section `{name}` needs --{flag} DIR")
    missed = False
    for name in names:
        print(f"\n{name}", flush=True)
        began = psutil.cpu_times()
        table = SECTIONS[name](options)
        missed |= table.missed
        if options.write:
            table.write(name, began)
    return int(missed)


sys.exit(main())
