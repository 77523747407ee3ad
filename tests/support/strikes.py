"""Kills and starts the roles of a job that runs `mixed_training`, which must outlive that."""

import json
import os
import random
import signal
from collections import Counter

import faults
from jobs import WAIT_TIMEOUT
from mixed_training import COMMIT_EVERY

STRIKES = 5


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

    def strike(self):
        """Kills the scheduler, a server, a worker or one of its ranks, or starts a lost role."""
        job, hosts = self.job, range(self.job.worker_count + self.job.server_count)
        choices = [host for host in hosts if host not in self.roles or self._may_die(host)]
        if not (choices := choices + [None] * (job.scheduler not in job.lost)):
            return
        if (host := self._chance.choice(choices)) is None:
            job.lost.append(job.scheduler)
            job.scheduler.popen.kill()
            self.done["killed the scheduler"] += 1
        elif host in self.roles:
            self._kill(host)
        else:
            is_worker = host < job.worker_count
            kind, ranks = ("worker", self._ranks[host]) if is_worker else ("server", None)
            self.roles[host] = job.start(kind, job.program.command, host, BYTEPS_LOCAL_SIZE=ranks)
            self.done[f"started a {kind}"] += 1

    def finish(self, seconds=WAIT_TIMEOUT):
        """Stops the training once every new worker has entered, and returns the number of steps."""
        job, workers = self.job, self.job.worker_count
        hosts = [host for host in self.roles if host < workers]
        job.wait_until(lambda: all(map(self._has_entered, hosts)), seconds)
        # A server that has just been started may come to a job that has ended.
        job.lost += [role for host, role in self.roles.items() if host >= workers]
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


def outlive_strikes(seed, train, mix, ranks, servers, **variables):
    """Runs a job on this machine that must outlive a few strikes, with the right results."""
    with faults.Training(len(ranks), servers, **mix.variables, **variables) as job:
        job.begin(ranks, train, mix).wait_for_steps(2 * COMMIT_EVERY)
        strikes, chance = Strikes(job, seed), random.Random(seed)
        for _ in range(STRIKES):
            strikes.strike()
            job.wait_for_steps(chance.choice([1, 4, 15]))
        print(mix, ranks, servers, variables, strikes.done)
        assert strikes.finish() > STRIKES and strikes.done
