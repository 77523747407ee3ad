"""Roles that are forks of the test's process, for the guest, where Python takes seconds to start.

A fork has its modules already. It runs what `bpslaunch` would, but a worker is its only rank, with
no launcher around it. It also leaves without the interpreter's last steps, so some jobs on each van
must start in the usual way.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys

import jobs
from byteps_like._launcher import bpslaunch

from byteps_like._roles import serving, start  # noqa: F401, since each fork would import `serving`.

start.job_key(jobs.TOKEN)  # The forks find this slow hash in the cache.


class ForkedRole(jobs.Process):
    """A role of a `jobs.Job`. One that is not a plain `bpslaunch` starts in the usual way."""

    def _spawn(self, env, log):
        if self.command[0] != jobs.BPSLAUNCH or env.get("BYTEPS_LOCAL_SIZE", "1") != "1":
            return super()._spawn(env, log)
        self.has_launcher = False
        return _Fork(lambda: self._run(env, log))

    def _run(self, env, log):
        os.environ.clear()
        os.environ.update(env)
        os.chdir(self.directory)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # pytest has replaced them.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
        if env["DMLC_ROLE"] != "worker":
            sys.argv = self.command
            sys.exit(bpslaunch.main())
        sys.argv = self.command[2:]  # What follows `bpslaunch python`.
        if sys.argv[0] == "-c":
            exec(sys.argv[1], {})
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")


class _Fork:
    """A forked process that runs a function, with the part of Popen that tests use."""

    def __init__(self, function):
        self._process = multiprocessing.get_context("fork").Process(target=function)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds):
        self._process.join(seconds)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a fork", seconds)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)
