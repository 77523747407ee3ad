"""ClusterJob: runs a job through an agent on each host. The launcher hosts the scheduler."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import byteps_like
from byteps_like import ConfigError, Error
from byteps_like._config.settings import read_settings, read_some
from byteps_like._host.interfaces import LOOPBACK, Interface
from byteps_like._roles import start

from .. import log
from ..agent.channel import HEARTBEAT_SECONDS
from ..agent.delivery import Message
from ..agent.recordings import Receiver
from ..agent.runner import RoleSpec
from ..hostfile import fill
from ..local import bypass
from ..local.process import ExitResult
from ..local.signals import (
    KEYBOARD_SIGNALS,
    PASSED_SIGNALS,
    STOP_SIGNALS,
    drain,
    signals_as_bytes,
    stopped_by,
)
from ..local.supervisor import Progress
from ..log import logger
from .agent_pool import Agent, AgentPool, cause_of
from .discovery import Discovery
from .failures import RoleState, first_cause
from .job_spec import JobSpec
from .network_choice import NetworkProber, named_interface, usual_interface
from .output import Output

_SERVER_EXIT_SECONDS = 5.0  # For the servers to end after the last worker.
_LAST_OUTPUT_SECONDS = 3.0  # After a signal, queued output gets only this long to be written.


def _check_version(agent: Agent) -> None:
    if agent.hello["version"] != byteps_like.__version__:
        raise ConfigError(
            f"{agent.host} has byteps_like {agent.hello['version']}, but this host has "
            f"{byteps_like.__version__}. Install the same version on every host."
        )


class ClusterJob:
    """Starts the roles, shows their output, passes on signals, and follows the discovery script.

    It all happens on the launcher's main thread, in a loop around `_handle_events()`.
    """

    def __init__(
        self, spec: JobSpec, pool: AgentPool, output: Output, discovery: Discovery | None
    ) -> None:
        self._spec, self._pool, self._output, self._discovery = spec, pool, output, discovery
        self._roles: dict[Agent, RoleState] = {}
        self._failed: list[RoleState] = []
        self._ranks_started = 0
        self._variables = dict(spec.environment)
        self._interface = LOOPBACK  # The first worker's interface. Later hosts use a similar one.
        self._is_stopping = self._was_signalled = False
        self._own_cause: ExitResult | None = None  # The launcher's own reason to end the job.
        self._remark = ""  # It is appended to the cause of the failure.
        self._recordings = Receiver(spec.recordings) if spec.recordings else None
        self._last_copy = 0.0  # When the last block of a recording arrived.
        self._unread: list[Agent] = []  # One entry for each block of output not yet acknowledged.
        # Where the agents of an elastic job keep the output if this launcher is lost.
        own_name = f"bps-output-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self._orphans_folder = (output.folder or Path(own_name)).absolute()

    def run(self) -> ExitResult:
        """Run the job to its end. Raises Error if it cannot be started."""
        self._start_agents()
        prober = NetworkProber(self._pool, list(self._roles))
        network = prober.choose(self._spec.interfaces, may_grow=self._discovery is not None)
        first = next(iter(self._roles))
        self._interface = network[first]
        self._variables["DMLC_NUM_WORKER"] = str(len(self._workers()))
        self._variables.setdefault("MASTER_ADDR", self._interface.address)
        self._variables.setdefault("MASTER_PORT", str(first.hello["free_port"]))
        if self._spec.needs_scheduler:
            self._start_scheduler()
        if self._spec.min_ranks:
            logger.info(
                "If this launcher is lost, the job goes on, and each host writes its output to %s.",
                self._orphans_folder,
            )
        # The loop must never block on output, so our own lines go through the terminal's queue.
        with log.redirected(partial(self._output.terminal.write, "stderr")):
            with signals_as_bytes() as signals:
                for number, role in enumerate(self._roles.values()):
                    self._start(role, network[role.agent], None if role.is_server else number)
                while any(role.result is None for role in self._workers()):
                    self._handle_events(signals)
                    self._check_ranks()
                    self._follow_discovery()
                self._wait_for_servers(signals)
            self._stop_lost_hosts()
            return self._conclude()

    def _wait_for_servers(self, signals: int) -> None:
        """Give the servers a moment to end, and longer while they send their recordings."""
        began = time.monotonic()
        while self._has_begun() and not all(role.result for role in self._roles.values()):
            if time.monotonic() > max(began, self._last_copy) + _SERVER_EXIT_SECONDS:
                break
            self._handle_events(signals)

    def _stop_lost_hosts(self) -> None:
        """When an elastic job is stopped, roles whose agents are lost may still be in it.

        If the scheduler merely vanished with this process, they would succeed it and go on.
        """
        lost = sorted({str(role.agent.host) for role in self._roles.values() if role.is_lost})
        if not (lost and self._is_stopping and self._spec.min_ranks):
            return
        self._scheduler.end_job(b"The job's launcher has stopped it.")
        with suppress(Error):
            self._scheduler.wait_ended()
        logger.warning(
            "The agents on %s were lost. If they are only cut off, their ranks may be going on, "
            "with their output in %s.",
            ", ".join(lost),
            self._orphans_folder,
        )

    def _start_agents(self) -> None:
        """Start an agent for each role, and wait for them. An elastic job may do without some."""
        spec = self._spec
        workers = [self._pool.add(host) for host in spec.workers]
        servers = [self._pool.add(host) for host in spec.servers for _ in range(host.slots)]
        for agent, loss in self._pool.await_hellos([*workers, *servers]):
            slots = sum(worker.host.slots for worker in workers if not worker.is_gone)
            if self._discovery is None or agent in servers or slots < spec.min_ranks:
                raise Error(cause_of(loss))
            self._discovery.ban(agent.host)
            logger.warning("%s The job begins without it.", cause_of(loss))
        for agent in workers:
            if not agent.is_gone:
                self._add_worker(agent)
        for number, agent in enumerate(servers):
            self._roles[agent] = RoleState(agent, [f"server{number}"], is_server=True)
        for agent in self._roles:
            _check_version(agent)

    def _workers(self) -> list[RoleState]:
        return [role for role in self._roles.values() if not role.is_server]

    def _has_begun(self) -> bool:
        """Whether the first generation has begun."""
        return any(role.progress.has_begun for role in self._roles.values())

    def _add_worker(self, agent: Agent, is_newcomer: bool = False) -> None:
        host = agent.host
        labels = [str(self._ranks_started + rank) for rank in range(host.slots)]
        if not self._spec.starts_ranks:
            labels = [f"worker{len(self._roles)}"]
        self._ranks_started += host.slots
        progress = Progress(alive=len(labels))
        self._roles[agent] = RoleState(agent, labels, is_newcomer=is_newcomer, progress=progress)

    def _start_scheduler(self) -> None:
        """Start the scheduler in this process, and add its address to the roles' variables."""
        spec, variables = self._spec, self._variables
        is_remote = any(agent.hello["launcher"] != LOOPBACK.address for agent in self._roles)
        variables |= {
            "DMLC_NUM_SERVER": str(sum(host.slots for host in spec.servers)),
            "DMLC_PS_ROOT_URI": LOOPBACK.address,
            "DMLC_PS_ROOT_PORT": "1",  # A placeholder, until the scheduler has its port.
            "BYTEPS_FORCE_DISTRIBUTED": "1",
        }
        # The loopback belongs to no RDMA port, and roles that share memory need no van.
        if self._interface == LOOPBACK and read_some(variables, "shared_memory").shared_memory:
            variables["DMLC_ENABLE_RDMA"] = "0"
        self._scheduler, self._settings = start.host_scheduler(
            read_settings(variables), spec.scheduler_port, is_remote or self._discovery is not None
        )
        variables["DMLC_PS_ROOT_PORT"] = str(self._settings.scheduler_port)

    def _start(self, role: RoleState, interface: Interface, worker_id: int | None) -> None:
        """Tell an agent to run its role on that interface."""
        spec = self._spec
        own = {"DMLC_ROLE": "server" if role.is_server else "worker"}
        if spec.needs_scheduler:
            own["DMLC_PS_ROOT_URI"] = role.agent.hello["launcher"]
            own["DMLC_NODE_HOST"] = interface.address
            if "GLOO_SOCKET_IFNAME" not in self._variables:  # Gloo would go by the host name.
                own["GLOO_SOCKET_IFNAME"] = interface.name
        if worker_id is not None:
            own["DMLC_WORKER_ID"] = str(worker_id)
        has_ranks = spec.starts_ranks and not role.is_server
        for label in role.labels:
            self._output.begin(label)
        role_spec = RoleSpec(
            command=[] if role.is_server else list(spec.command),
            environment=self._variables | own,
            directory=spec.directory,
            recordings=str(spec.recordings) if spec.recordings else None,
            labels=role.labels,
            first_rank=int(role.labels[0]) if has_ranks else None,
            job_size=self._ranks_started,
            min_ranks=min(spec.min_ranks, 1),
            orphans_folder=str(self._orphans_folder) if spec.min_ranks else None,
        )
        self._pool.send(role.agent, "run", spec=role_spec._asdict())

    def _handle_events(self, signals: int) -> None:
        """Wait a moment, and handle the messages and signals that have come."""
        terminal = self._output.terminal
        for agent, message in self._pool.events(
            0.02 if self._unread else HEARTBEAT_SECONDS, [signals]
        ):
            self._on_message(self._roles[agent], message)
        for number in drain(signals):
            self._on_signal(number)
        if terminal.problem and not self._is_stopping:
            self._on_signal(signal.SIGTERM)
            self._own_cause = ExitResult(1, f"Cannot write the job's output: {terminal.problem}.")
        while self._unread and (self._is_stopping or not terminal.is_behind):
            self._pool.send(self._unread.pop(), "read")

    def _on_message(self, role: RoleState, message: Message) -> None:
        kind = message["kind"]
        if kind == "output":
            self._output.write(message["label"], message["stream"], message["data"])
            self._unread.append(role.agent)
        elif kind == "recordings" and self._recordings is not None:
            self._pool.send(role.agent, "wanted", names=self._recordings.wanted(message["sizes"]))
        elif kind == "recording" and self._recordings is not None:
            self._recordings.store(message)
            self._last_copy = time.monotonic()
            self._pool.send(role.agent, "stored")
        elif kind == "hello":
            self._admit(role)
        elif kind == "progress":
            self._on_progress(role, Progress(**message["progress"]))
        elif kind == "failing":
            role.early_failure = ExitResult(**message["result"])
            self._on_failure(role)
        elif kind == "ended":
            self._on_end(role, ExitResult(**message["result"]))
        elif kind == "lost":
            role.is_lost = role.progress.has_begun
            self._on_end(role, ExitResult(1, cause_of(message)))

    def _on_progress(self, role: RoleState, progress: Progress) -> None:
        role.progress = progress
        if role.is_server:
            return
        # One host was told to stop. The job cannot go on without it, so all ranks get the signal,
        # and the time to save their work.
        if (number := progress.own_signal) and not self._spec.min_ranks and not self._is_stopping:
            self._ask_to_stop(number, stopped_by(number, f"The agent on {role.agent.host}"))
        if progress.has_failed:
            self._on_failure(role)

    def _admit(self, role: RoleState) -> None:
        """Start the worker of a host that the discovery script has added."""
        try:
            _check_version(role.agent)
            if self._spec.interfaces:
                interface = named_interface(
                    role.agent, self._spec.interfaces, self._interface.version
                )
            else:
                interface = usual_interface(role.agent, self._interface)
        except ConfigError as error:
            self._on_end(role, ExitResult(1, str(error)))
        else:
            self._start(role, interface, None)

    def _on_end(self, role: RoleState, result: ExitResult) -> None:
        if role.is_retired and result.status:
            text = "has left the discovery script's list, before the others could go on without it."
            result = ExitResult(result.status, f"{role.agent.host} {text}")
            self._failed.append(role)
        role.result = result
        role.progress = role.progress._replace(alive=0)
        self._pool.dismiss(role.agent)
        for label in role.labels:
            self._output.finish(label)
        if result.status and not role.is_retired:
            self._on_failure(role)
            if not self._is_stopping and not result.is_secondary:
                logger.warning("%s The job tries to go on without it.", result.message)
        if self._discovery is not None and not role.is_server and not role.is_retired:
            self._discovery.ban(role.agent.host)

    def _on_failure(self, role: RoleState) -> None:
        """Note a role's failure, and abort the job unless it can go on without that role.

        A job that has begun survives the loss of a server. An elastic job also survives the loss of
        a worker that was running, or that came late.
        """
        is_running = role.progress.has_begun
        if role.is_retired or (role.is_server and (is_running or self._has_begun())):
            return
        if role not in self._failed:
            self._failed.append(role)
        if self._is_stopping or (self._spec.min_ranks and (is_running or role.is_newcomer)):
            return
        if not is_running and role.failure is None:  # Its agent is about to say what happened.
            return
        if not is_running and role.failure is not None and self._spec.needs_scheduler:
            # The ranks that wait in init() then raise with the cause.
            start.report_early_failure(self._settings, role.failure.message)
        self._abort()

    def _abort(self, cause: ExitResult | None = None) -> None:
        self._own_cause = self._own_cause or cause
        self._is_stopping = True
        self._tell_all(list(self._roles.values()), "abort")

    def _tell_all(self, roles: Sequence[RoleState], kind: str, **fields: object) -> None:
        """Send a message to the roles. If the job is stopping, drop those that never connected."""
        for role in roles:
            if role.agent.route:
                self._pool.send(role.agent, kind, **fields)
            elif role.result is None and self._is_stopping:
                self._retire(role)

    def _ask_to_stop(self, number: int, cause: ExitResult) -> None:
        """Pass a signal to the workers. The servers stay, since saving may exchange tensors."""
        if not self._is_stopping:
            self._own_cause = cause
        self._is_stopping = True
        self._tell_all(self._workers(), "stop", number=number)

    def _on_signal(self, number: int) -> None:
        if number in KEYBOARD_SIGNALS and self._was_signalled:
            self._tell_all(self._workers(), "kill")
        elif number in STOP_SIGNALS:
            self._was_signalled = True
            self._ask_to_stop(number, stopped_by(number))
        elif number in PASSED_SIGNALS:
            self._tell_all(self._workers(), "signal", number=number)
        elif number == signal.SIGTSTP:
            self._tell_all(list(self._roles.values()), "pause", on=True)
            time.sleep(HEARTBEAT_SECONDS)  # ZeroMQ's thread must send that before we stop.
            os.kill(os.getpid(), signal.SIGSTOP)
            self._tell_all(list(self._roles.values()), "pause", on=False)

    def _check_ranks(self) -> None:
        """Look for the reasons to end the job that no agent can see by itself."""
        if self._is_stopping:
            return
        workers, spec = self._workers(), self._spec
        if spec.needs_scheduler and not self._has_begun():
            start.check_resources(self._scheduler)
        finished = [role for role in workers if role.has_finished]
        absent = next(
            (r for r in finished if not r.progress.has_entered and not r.is_newcomer), None
        )
        resets = max(role.progress.generation for role in workers)
        alive = sum(role.progress.alive for role in workers)
        if absent and spec.starts_ranks and any(role.progress.has_entered for role in workers):
            text = f"Rank {absent.labels[0]} on {absent.agent.host} ended without calling init()."
            start.report_early_failure(self._settings, text)
            self._abort(ExitResult(1, text, label=absent.labels[0]))
        elif spec.max_resets is not None and resets > spec.max_resets:
            self._abort(ExitResult(1, f"The job has regrouped {resets} times (--reset-limit)."))
        elif alive < spec.min_ranks and self._discovery is None and not finished:
            self._remark = f" That leaves fewer than {spec.min_ranks} ranks (--min-np)."
            self._abort()

    def _follow_discovery(self) -> None:
        """Retire the hosts that have left the script's list, and add those that are new."""
        if self._discovery is None or self._is_stopping or not self._has_begun():
            return
        listed = {host.identity for host in self._discovery.listed}
        running = [role for role in self._workers() if role.result is None]
        has_finished = any(role.has_finished for role in self._workers())
        if has_finished or not any(role.progress.has_begun for role in running):
            for role in running:
                if role.is_newcomer and not role.progress.has_begun and not role.is_retired:
                    self._retire(role)  # No running rank is left to give it the state.
            return
        leaving = [r for r in running if r.agent.host.identity not in listed and not r.is_retired]
        # Only running ranks have the training state. So hosts may leave only if a host that stays
        # has begun a generation, and thus has the state too.
        staying = [role for role in running if role not in leaving and not role.is_retired]
        for role in leaving if any(role.progress.has_begun for role in staying) else ():
            logger.info("%s has left the discovery script's list, and so the job.", role.agent.host)
            self._retire(role)
        taken = {role.agent.host.identity for role in running}
        free = [host for host in self._discovery.usable() if host.identity not in taken]
        for host in fill(free, self._spec.max_ranks - sum(r.progress.alive for r in staying)):
            self._add_worker(self._pool.add(host), is_newcomer=True)

    def _retire(self, role: RoleState) -> None:
        """Take a role out of the job."""
        role.is_retired = True
        if role.agent.route:
            self._pool.send(role.agent, "stop", number=signal.SIGTERM)
        else:
            self._on_end(role, ExitResult(0))

    def _conclude(self) -> ExitResult:
        """Choose the job's result, and write the last of its output."""
        for role in self._roles.values():
            for label in role.labels:
                self._output.finish(label)
        result = first_cause(self._failed, self._workers(), self._spec.min_ranks > 0)
        if self._remark:
            result = result._replace(
                status=result.status or 1, message=result.message + self._remark
            )
        result = self._own_cause or result
        if self._spec.starts_ranks:
            ended = [role.result for role in self._workers() if role.result]
            result = result._replace(
                has_entered=any(one.has_entered for one in ended),
                has_exchanged=any(one.has_exchanged for one in ended),
            )
            result = bypass.judged(result, self._ranks_started, self._variables)
        if (copies := self._recordings) is not None and copies.sizes:
            outcome = f"failed: {copies.problem}" if copies.problem else "is done"
            logger.info("Copying the hosts' recordings to %s %s.", copies.folder, outcome)
        self._output.repeat_last_lines(result.label)
        self._output.terminal.flush(_LAST_OUTPUT_SECONDS if self._was_signalled else None)
        return result
