"""Real MPI, Slurm and Ray clusters on netlab hosts. Each keeps its files in a given folder."""

import os
import secrets
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from jobs import Process, wait_until
from needs import need


def need_programs(*programs):
    for program in programs:
        need(shutil.which(program), f"{program} is not installed")


class Hosts(ExitStack):
    """Netlab hosts that resolve each other's names, and their own to loopback, as Debian does.

    The hosts share `folder` as their home, and are given no token. `aliases` maps further names to
    the numbers of hosts.
    """

    def __init__(self, lab, folder, aliases=None):
        super().__init__()
        self.lab, self.folder = lab, folder
        for host in range(lab.hosts):
            addresses = ["127.0.1.1" if i == host else lab.address(i) for i in range(lab.hosts)]
            lines = [f"{address} host{i}\n" for i, address in enumerate(addresses)]
            lines += [f"{lab.address(i)} {name}\n" for name, i in (aliases or {}).items()]
            (folder / f"hosts{host}").write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def prefix(self, host):
        """Returns the words before a command that make it run on `host`, with its /etc/hosts."""
        # The mount is private to the command, since `ip netns exec` makes a mount namespace.
        names = 'mount --bind "$0" /etc/hosts && exec "$@"'
        return [*self.lab.prefix(host), "sh", "-c", names, str(self.folder / f"hosts{host}")]

    def start(self, command, host=0, **variables):
        unset = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
        login = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": self.folder}
        cleared = ["env", *(f"-u{name}" for name in unset if name not in variables)]
        return self.enter_context(
            Process([*cleared, *command], login | variables, self.prefix(host))
        )


class Mpi(Hosts):
    """mpirun runs on the last host, and reaches the others through a stand-in for ssh."""

    def __init__(self, lab, folder):
        super().__init__(lab, folder)
        self.agent = folder / "rsh"
        cases = [f"host{i}) set -- {shlex.join(self.prefix(i))} ;;" for i in range(lab.hosts)]
        lines = ["#!/bin/sh", 'host=$1; shift; command="$*"', "case $host in", *cases, "esac"]
        self.agent.write_text("\n".join([*lines, 'exec "$@" sh -c "$command"\n']))
        self.agent.chmod(0o755)

    def open_mpi(self, *words, **variables):
        mpirun = os.environ.get("OPEN_MPIRUN", "mpirun.openmpi")
        need_programs(mpirun)
        options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        options += ["--mca", "plm_rsh_agent", self.agent, "--mca", "plm_rsh_no_tree_spawn", 1]
        for name in variables:
            options += ["-x", name]
        return self.start([mpirun, *options, *words], self.lab.hosts - 1, **variables)

    def mpich(self, *words, **variables):
        need_programs("mpirun.mpich")
        options = ["-launcher", "rsh", "-launcher-exec", self.agent]
        return self.start(["mpirun.mpich", *options, *words], self.lab.hosts - 1, **variables)


_SLURM_CONF = """
ClusterName=lab
SlurmctldHost=host0({controller})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
LaunchParameters=use_interactive_step
MessageTimeout=60
MailProg=/bin/true
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm(Hosts):
    """A Slurm cluster. Every host is a node that claims 8 CPUs, and host 0 is the controller."""

    def boot(self):
        need_programs("slurmctld", "slurmd", "srun")
        lab, self.conf = self.lab, self.folder / "slurm.conf"
        nodes = (f"NodeName=host{i} NodeAddr={lab.address(i)} CPUs=8" for i in range(lab.hosts))
        values = {"controller": lab.address(0), "folder": self.folder, "nodes": "\n".join(nodes)}
        self.conf.write_text(_SLURM_CONF.format(**values))
        # Nothing here uses cgroups, but slurmd would look for them to choose the plugin.
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for host in range(lab.hosts):
            (self.folder / f"host{host}").mkdir()
        daemons = [self.start(["slurmctld", "-D", "-i"])]
        daemons[0].wait_for_output("Running as primary controller")
        daemons += [self.start(["slurmd", "-D"], host) for host in range(lab.hosts)]

        def is_up():
            for daemon in daemons:
                assert daemon.popen.poll() is None, daemon.output
            states = self.start(["sinfo", "--noheader", "--Node", "--format=%t"]).succeed()
            return states.split() == ["idle"] * lab.hosts

        wait_until(is_up)
        return self

    def start(self, command, host=0, **variables):
        return super().start(command, host, SLURM_CONF=self.conf, **variables)


class Ray(Hosts):
    """A Ray cluster with a node on each host. Host 0 is the head."""

    def boot(self, *options):
        """Starts the nodes. `options` has a string of `ray start` options for each host."""
        self.token = secrets.token_hex(32)
        head = ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
        for host, own in enumerate(options):
            command = [sys.executable, "-m", "ray.scripts.scripts", "start", *own.split()]
            command += [f"--node-ip-address={self.lab.address(host)}"]
            command += [f"--object-store-memory={80 << 20}", f"--plasma-directory={self.folder}"]
            to_head = [f"--address={self.lab.address(0)}:6379"]
            command += to_head if host else [*head, f"--temp-dir={self.folder}"]
            self.start(command, host).succeed()
        return self

    def start(self, command, host=0, **variables):
        common = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ADDRESS": f"{self.lab.address(0)}:6379"}
        common |= {"RAY_enable_worker_prestart": 0, "RAY_prestart_worker_first_driver": 0}
        common |= {"RAY_memory_monitor_refresh_ms": 0, "RAY_TMPDIR": self.folder}
        # A loaded machine must not look like a dead node.
        common |= {"RAY_raylet_start_wait_time_s": 200, "RAY_agent_register_timeout_ms": 200_000}
        common |= {"RAY_health_check_failure_threshold": 100}
        common |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        return super().start(command, host, **common | variables)
