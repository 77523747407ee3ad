"""Runs byteps_like and its peers in turn on netlab hosts, and compares them with the targets.

Needs root. The exit status is 1 if a target is missed, or a section fails.
See docs/reference/performance.md.
"""

import argparse
import os
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "support"))

import adaptation
import frameworks
import launching
import links
import lossless
import psutil
import rdma
import recovery
import resources
import scaling
import sending_less
import simulated
import speed
import tables
import timelines
import training

SECTIONS = {
    section.__name__: section
    for section in (
        lossless.real_gradients,
        lossless.fewer_workers,
        lossless.sixteen_hosts,
        lossless.coder_cost,
        lossless.coder,
        training.autocast_step,
        training.trainer_step,
        training.lossy_step,
        training.step_with_spares,
        training.mlp_step,
        training.distilgpt2_step,
        training.small_parameters,
        training.one_gpu,
        training.collectives,
        training.cross_barrier,
        training.wrapper,
        frameworks.tensorflow,
        frameworks.plugins,
        frameworks.keras_and_jax,
        frameworks.small_variables,
        sending_less.zeros,
        sending_less.rows,
        sending_less.compression,
        sending_less.accuracy,
        sending_less.asynchronous,
        tables.table_steps,
        tables.table_prefetch,
        tables.table_server,
        tables.table_losses,
        tables.table_checkpoints,
        links.push_and_pull,
        links.limit,
        speed.spares,
        speed.horovod,
        speed.no_limit,
        speed.one_host,
        speed.sizes,
        adaptation.slow_spares,
        adaptation.urgent,
        recovery.lost_servers,
        recovery.lost_workers,
        recovery.lost_scheduler,
        recovery.failing_links,
        launching.start,
        launching.server_start,
        launching.threads,
        launching.plan,
        resources.cpu,
        resources.memory,
        scaling.hosts,
        scaling.briefings,
        scaling.tensors,
        scaling.names,
        timelines.timeline,
        rdma.rdma_sums,
        rdma.rdma_speed,
        rdma.rdma_work,
        rdma.rdma_copies,
        simulated.simulated_links,
        simulated.simulated_ports,
        simulated.chunk_cost,
    )
}


def main():
    parser = argparse.ArgumentParser(prog="python tests/benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)} [all]")
    parser.add_argument("--horovod", type=Path, metavar="DIR", help="a conda environment with it")
    parser.add_argument("--horovod-tensorflow", type=Path, metavar="DIR", help="another such")
    parser.add_argument("--torchrec", type=Path, metavar="DIR", help="a folder with its packages")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="for the section one_gpu")
    parser.add_argument("--write", action="store_true", help="update the manual")
    options = parser.parse_args()
    names = options.sections or [name for name in SECTIONS if options.device or name != "one_gpu"]
    if "one_gpu" in names and not options.device:
        parser.error("the section `one_gpu` needs --device")
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(sorted(unknown))}")
    if os.geteuid() != 0:
        parser.error("netlab needs root")
    programs = ["ip", "tc", *["mpirun.openmpi"] * ("one_host" in names)]
    programs += ["iperf3"] * ("limit" in names or "push_and_pull" in names)
    programs += ["ib_write_bw", "fi_pingpong"] * ("rdma_speed" in names)
    if missing := [program for program in programs if not shutil.which(program)]:
        parser.error(f"these programs are missing: {', '.join(missing)}")
    for name, flag in (("horovod", "horovod"), ("tensorflow", "horovod-tensorflow")):
        prefix = getattr(options, flag.replace("-", "_"))
        if name in names and not (prefix and (prefix / "bin/mpiexec").exists()):
            parser.error(f"the section `{name}` needs --{flag} DIR")
    if "table_steps" in names and not (
        options.torchrec and (options.torchrec / "torchrec").exists()
    ):
        parser.error("the section `table_steps` needs --torchrec DIR")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the lab is taken down.
    missed, failed = False, []
    for name in names:
        print(f"\n{name}", flush=True)
        began, began_at = psutil.cpu_times(), time.monotonic()
        try:
            table = SECTIONS[name](options)
        except Exception:  # A whole run takes hours, so the other sections still run.
            traceback.print_exc()
            failed.append(name)
            continue
        print(f"{name} took {time.monotonic() - began_at:.0f} s.", flush=True)
        missed |= table.missed
        if options.write:
            table.write(name, began)
    if failed:
        print(f"\nThese sections have failed: {' '.join(failed)}")
    return int(missed or bool(failed))


sys.exit(main())
