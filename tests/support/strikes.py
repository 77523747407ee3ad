"""Kills and starts the roles of a job that runs `mixed_training`, which must outlive that."""

import json
import os
import random
import signal
from collections import Counter

import faults
import jobs
from mixed_training import COMMIT_EVERY, STORE_EVERY

STRIKES = 5
SCHEDULER = -1  # As the target of a strike. The other targets are hosts.


class Strikes:
    """Chooses and strikes the roles of a running job. Each worker and server has its own host.

    The roles on the `spared` hosts are never killed. `done` counts what has happened.
    """

    def __init__(self, job, seed, spared=()):
        self.job, self.done = job, Counter()
        self.roles = dict(enumerate([*job.workers, *job.servers]))  # By host.
        self._chance, self._spared = random.Random(seed), spared
        self._killed = set()  # A launcher reaps its ranks only when it ends.
        self._ranks = [len(self._pids(host)) for host in range(job.worker_count)]
        self._is_elastic = bool(job.variables.get("BYTEPS_MIN_RANKS"))

    def targets(self):
        """What the job can lose now, and the hosts that have lost their role."""
        hosts = range(self.job.worker_count + self.job.server_count)
        found = [host for host in hosts if host not in self.roles or self._may_die(host)]
        return found + [SCHEDULER] * (self.job.scheduler not in self.job.lost)

    def strike_at_random(self):
        if targets := self.targets():
            self.strike(self._chance.choice(targets))

    def strike(self, host):
        """Kills the scheduler, a server, a worker or one of its ranks, or starts a lost role."""
        job = self.job
        if host == SCHEDULER:
            job.lost.append(job.scheduler)
            job.scheduler.popen.send_signal(signal.SIGKILL)
            self.done["killed the scheduler"] += 1
        elif host in self.roles:
            self._kill(host)
        else:
            is_worker = host < job.worker_count
            kind, ranks = ("worker", self._ranks[host]) if is_worker else ("server", None)
            self.roles[host] = job.start(kind, job.program.command, host, BYTEPS_LOCAL_SIZE=ranks)
            self.done[f"started a {kind}"] += 1

    def finish(self, seconds=jobs.WAIT_TIMEOUT):
        """Stops the training once every new worker has entered, and returns the number of steps."""
        job, workers = self.job, self.job.worker_count
        hosts = [host for host in self.roles if host < workers]
        job.wait_until(lambda: all(map(self._has_entered, hosts)), seconds)
        # A server that has just been started may come to a job that has ended.
        servers = [role for host, role in self.roles.items() if host >= workers]
        job.lost += [server for server in servers if server not in job.servers]
        (steps,) = set(job.finish())
        assert not job.count("AssertionError")
        return steps

    def _kill(self, host):
        role, living = self.roles[host], sorted(self._pids(host))
        victims = self._chance.choice([living, [self._chance.choice(living)]])
        what = "a server" if host >= self.job.worker_count else "a worker"
        if victims == living:
            self.job.lost.append(self.roles.pop(host))
        else:
            what = "one of a worker's ranks"
        for victim in victims:
            os.kill(victim, signal.SIGKILL)
        self._killed.update(victims)
        self.done[f"killed {what}" + " after a takeover" * (faults.SUCCEEDED in role.output)] += 1

    def _secured(self):
        return json.loads((self.job.directory / "secured").read_text())

    def _pids(self, host):
        """The processes of the server on a host, or of the living ranks."""
        role = self.roles[host]
        has_launcher = host < self.job.worker_count and role.has_launcher
        return {process.pid for process in role.family()[has_launcher:]} - self._killed

    def _has_entered(self, host):
        ranks = self._pids(host)
        return bool(ranks) and ranks <= set(self._secured()["ranks"])

    def _may_die(self, host):
        """Whether a rank of the last commit would stay, and a copy of each shard."""
        secured = self._secured()
        staying = {pid for other in self.roles if other != host for pid in self._pids(other)}
        if host < self.job.worker_count:
            has_heir = staying.intersection(secured["ranks"])
            if not (self._is_elastic and has_heir and self._has_entered(host)):
                return False
        has_copies = all(staying.intersection(copies) for copies in secured["copies"])
        return has_copies and host not in self._spared


def outlive_strikes(seed, train, mix, ranks, servers, first=(), **variables):
    """Runs a job on this machine that must outlive a few strikes, with the right results.

    The `first` strikes have these targets. A second job then checks the commit on disk.
    """
    variables |= mix.variables
    with faults.Training(len(ranks), servers, **variables) as job:
        job.begin(ranks, train, mix).wait_for_steps(STORE_EVERY * COMMIT_EVERY)
        strikes, chance = Strikes(job, seed), random.Random(seed)
        for number in range(STRIKES):
            if number < len(first):
                strikes.strike(first[number])
            else:
                strikes.strike_at_random()
            job.wait_for_steps(chance.choice([1, 4, 15]))
        if job.scheduler in job.lost:
            job.wait_until(lambda: job.count(faults.SUCCEEDED))
        print(mix, ranks, servers, variables, strikes.done)
        steps = strikes.finish()
        if mix.stores_commits:  # The file "stop" is there, so this job only checks its end.
            (stored,) = set(jobs.run(train, job.directory, mix, ranks=[1, 1], **variables))
            assert 0 < stored <= steps
