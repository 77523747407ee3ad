"""Runs a job through agents. Its scheduler is a thread of the launcher."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Sequence

import byteps_like
from byteps_like import ConfigError, Error, _roles
from byteps_like._diagnosis.interfaces import LOOPBACK, Interface
from byteps_like._settings import read_settings

from ..children import Ending
from ..hosts import fill
from ..processes import Progress
from ..signals import PASSED_SIGNALS, STOP_SIGNALS, drain, signals_as_bytes, stopped_by
from .causes import Role, first_cause
from .discovery import Discovery
from .fleet import Agent, Fleet, cause_of
from .line import BEAT_SECONDS, Message
from .order import Order
from .output import Output
from .recordings import Receiver
from .survey import Survey, named_interface, usual_interface

_SERVERS_FAREWELL_SECONDS = 5.0
_LAST_OUTPUT_SECONDS = 3.0  # After a signal.


def _check_version(agent: Agent) -> None:
    if agent.hello["version"] != byteps_like.__version__:
        raise ConfigError(
            f"{agent.host} has byteps_like {agent.hello['version']}, but this host has "
            f"{byteps_like.__version__}. Install the same version on every host."
        )


class Job:
    def __init__(
        self, order: Order, fleet: Fleet, output: Output, discovery: Discovery | None
    ) -> None:
        self._order, self._fleet, self._output, self._discovery = order, fleet, output, discovery
        self._roles: dict[Agent, Role] = {}
        self._failed: list[Role] = []
        self._ranks_started = 0
        self._variables = dict(order.environment)
        self._interface = LOOPBACK  # The first worker's.
        self._is_stopping = self._was_signalled = False
        self._own_cause: Ending | None = None  # The launcher's own reason to end the job.
        self._remark = ""
        self._recordings = Receiver(order.recordings) if order.recordings else None
        self._last_copy = 0.0
        self._unread: list[Agent] = []  # One entry for each piece of output.

    def run(self) -> Ending:
        self._start_agents()
        survey = Survey(self._fleet, list(self._roles))
        network = survey.choose(self._order.interfaces, may_grow=self._discovery is not None)
        first = next(iter(self._roles))
        self._interface = network[first]
        self._describe_the_job(first)
        with signals_as_bytes() as signals:
            for number, role in enumerate(self._roles.values()):
                self._start(role, network[role.agent], None if role.is_server else number)
            while any(role.ending is None for role in self._workers()):
                self._turn(signals)
                self._check_ranks()
                self._follow_discovery()
            ended = time.monotonic()
            while self._has_begun() and not all(role.ending for role in self._roles.values()):
                if time.monotonic() > max(ended, self._last_copy) + _SERVERS_FAREWELL_SECONDS:
                    break
                self._turn(signals)
        return self._ending()

    def _start_agents(self) -> None:
        order = self._order
        workers = [self._fleet.add(host) for host in order.workers]
        servers = [self._fleet.add(host) for host in order.servers for _ in range(host.slots)]
        for agent, loss in self._fleet.greet([*workers, *servers]):
            slots = sum(worker.host.slots for worker in workers if not worker.is_gone)
            if self._discovery is None or agent in servers or slots < order.min_ranks:
                raise Error(cause_of(loss))
            self._discovery.bar(agent.host)
            print(f"bps: {cause_of(loss)} The job begins without it.", file=sys.stderr)
        for agent in workers:
            if not agent.is_gone:
                self._add_worker(agent)
        for number, agent in enumerate(servers):
            self._roles[agent] = Role(agent, [f"server{number}"], is_server=True)
        for agent in self._roles:
            _check_version(agent)

    def _workers(self) -> list[Role]:
        return [role for role in self._roles.values() if not role.is_server]

    def _has_begun(self) -> bool:
        return any(role.progress.generation >= 0 for role in self._roles.values())

    def _add_worker(self, agent: Agent, is_latecomer: bool = False) -> None:
        host = agent.host
        labels = [str(self._ranks_started + rank) for rank in range(host.slots)]
        if not self._order.starts_ranks:
            labels = [f"worker{len(self._roles)}"]
        self._ranks_started += host.slots
        progress = Progress(alive=len(labels))
        self._roles[agent] = Role(agent, labels, is_latecomer=is_latecomer, progress=progress)

    def _describe_the_job(self, first: Agent) -> None:
        order, variables = self._order, self._variables
        variables["DMLC_NUM_WORKER"] = str(len(self._workers()))
        variables.setdefault("MASTER_ADDR", self._interface.address)
        variables.setdefault("MASTER_PORT", str(first.hello["free_port"]))
        if not order.needs_scheduler:
            return
        is_remote = any(agent.hello["launcher"] != LOOPBACK.address for agent in self._roles)
        variables |= {
            "DMLC_NUM_SERVER": str(sum(host.slots for host in order.servers)),
            "DMLC_PS_ROOT_URI": LOOPBACK.address,
            "DMLC_PS_ROOT_PORT": "1",
            "BYTEPS_FORCE_DISTRIBUTED": "1",
        }
        if self._interface == LOOPBACK:  # It belongs to no RDMA port, and memory is shared anyway.
            variables["DMLC_ENABLE_RDMA"] = "0"
        self._scheduler, self._settings = _roles.host_scheduler(
            read_settings(variables), order.scheduler_port, is_remote or self._discovery is not None
        )
        variables["DMLC_PS_ROOT_PORT"] = str(self._settings.scheduler_port)

    def _start(self, role: Role, interface: Interface, worker_id: int | None) -> None:
        order = self._order
        own = {"DMLC_ROLE": "server" if role.is_server else "worker"}
        if order.needs_scheduler:
            own["DMLC_PS_ROOT_URI"] = role.agent.hello["launcher"]
            own["DMLC_NODE_HOST"] = interface.address
            if "GLOO_SOCKET_IFNAME" not in self._variables:  # It would go by the host's name.
                own["GLOO_SOCKET_IFNAME"] = interface.name
        if worker_id is not None:
            own["DMLC_WORKER_ID"] = str(worker_id)
        has_ranks = order.starts_ranks and not role.is_server
        for label in role.labels:
            self._output.begin(label)
        self._fleet.send(
            role.agent,
            "run",
            command=[] if role.is_server else list(order.command),
            environment=self._variables | own,
            directory=order.directory,
            recordings=order.recordings and str(order.recordings),
            labels=role.labels,
            place=[int(role.labels[0]), self._ranks_started] if has_ranks else None,
            min_ranks=min(order.min_ranks, 1),
        )

    def _turn(self, signals: int) -> None:
        terminal = self._output.terminal
        for agent, message in self._fleet.events(0.02 if self._unread else BEAT_SECONDS, [signals]):
            self._on_message(self._roles[agent], message)
        for number in drain(signals):
            self._on_signal(number)
        if terminal.problem and not self._is_stopping:
            self._on_signal(signal.SIGTERM)
            self._own_cause = Ending(1, f"Cannot write the job's output: {terminal.problem}.")
        while self._unread and (self._is_stopping or not terminal.is_behind):
            self._fleet.send(self._unread.pop(), "read")

    def _on_message(self, role: Role, message: Message) -> None:
        kind = message["kind"]
        if kind == "output":
            self._output.write(message["label"], message["stream"], message["data"])
            self._unread.append(role.agent)
        elif kind == "recordings" and self._recordings is not None:
            self._fleet.send(role.agent, "wanted", names=self._recordings.wanted(message["sizes"]))
        elif kind == "recording" and self._recordings is not None:
            self._recordings.store(message)
            self._last_copy = time.monotonic()
            self._fleet.send(role.agent, "stored")
        elif kind == "hello":
            self._admit(role)
        elif kind == "progress":
            role.progress = Progress(**message["progress"])
            if role.progress.has_failed and not role.is_server:
                self._on_failure(role)
        elif kind == "failing":
            role.early_failure = Ending(*message["ending"])
            self._on_failure(role)
        elif kind == "ended":
            self._on_end(role, Ending(*message["ending"]))
        elif kind == "lost":
            self._on_end(role, Ending(1, cause_of(message)))

    def _admit(self, role: Role) -> None:
        try:
            _check_version(role.agent)
            if self._order.interfaces:
                interface = named_interface(role.agent, self._order.interfaces)
            else:
                interface = usual_interface(role.agent, self._interface)
        except ConfigError as error:
            self._on_end(role, Ending(1, str(error)))
        else:
            self._start(role, interface, None)

    def _on_end(self, role: Role, ending: Ending) -> None:
        if role.is_retired and ending.status:
            text = "has left the discovery script's list, before the others could go on without it."
            ending = Ending(ending.status, f"{role.agent.host} {text}")
            self._failed.append(role)
        role.ending = ending
        role.progress = role.progress._replace(alive=0)
        self._fleet.dismiss(role.agent)
        for label in role.labels:
            self._output.finish(label)
        if ending.status and not role.is_retired:
            self._on_failure(role)
            if not self._is_stopping and not ending.is_hearsay:
                self._output.terminal.tell(f"{ending.message} The job tries to go on without it.")
        if self._discovery is not None and not role.is_server and not role.is_retired:
            self._discovery.bar(role.agent.host)

    def _on_failure(self, role: Role) -> None:
        is_running = role.progress.generation >= 0
        if role.is_retired or (role.is_server and (is_running or self._has_begun())):
            return
        if role not in self._failed:
            self._failed.append(role)
        if self._is_stopping or (self._order.min_ranks and (is_running or role.is_latecomer)):
            return
        if not is_running and role.failure is None:  # Its agent is about to say what happened.
            return
        if not is_running and role.failure is not None and self._order.needs_scheduler:
            # The ranks that wait in init() then raise with the cause.
            _roles.report_early_failure(self._settings, role.failure.message)
        self._abort()

    def _abort(self, cause: Ending | None = None) -> None:
        self._own_cause = self._own_cause or cause
        self._is_stopping = True
        self._tell_all(list(self._roles.values()), "abort")

    def _tell_all(self, roles: Sequence[Role], kind: str, **fields: object) -> None:
        for role in roles:
            if role.agent.route:
                self._fleet.send(role.agent, kind, **fields)
            elif role.ending is None and self._is_stopping:
                self._retire(role)

    def _on_signal(self, number: int) -> None:
        if number in STOP_SIGNALS:
            self._was_signalled = True
            self._own_cause = self._own_cause or (None if self._is_stopping else stopped_by(number))
            self._is_stopping = True
        if number in STOP_SIGNALS or number in PASSED_SIGNALS:
            # The servers stay, for ranks that exchange something as they save their work.
            self._tell_all(self._workers(), "signal", number=number)
        elif number == signal.SIGTSTP:
            self._tell_all(list(self._roles.values()), "pause", on=True)
            time.sleep(BEAT_SECONDS)  # For ZeroMQ's thread to send that.
            os.kill(os.getpid(), signal.SIGSTOP)
            self._tell_all(list(self._roles.values()), "pause", on=False)

    def _check_ranks(self) -> None:
        """For what no agent can see by itself."""
        if self._is_stopping:
            return
        workers, order = self._workers(), self._order
        finished = [r for r in workers if r.ending and not r.failure and not r.is_retired]
        absent = next((r for r in finished if not r.progress.joined and not r.is_latecomer), None)
        resets = max(role.progress.generation for role in workers)
        alive = sum(role.progress.alive for role in workers)
        if absent and order.starts_ranks and any(role.progress.joined for role in workers):
            text = f"Rank {absent.labels[0]} on {absent.agent.host} ended without calling init()."
            _roles.report_early_failure(self._settings, text)
            self._abort(Ending(1, text, label=absent.labels[0]))
        elif order.most_resets is not None and resets > order.most_resets:
            self._abort(Ending(1, f"The job has regrouped {resets} times (--reset-limit)."))
        elif alive < order.min_ranks and self._discovery is None and not finished:
            self._remark = f" That leaves fewer than {order.min_ranks} ranks (--min-np)."
            self._abort()

    def _follow_discovery(self) -> None:
        if self._discovery is None or self._is_stopping or not self._has_begun():
            return
        listed = {host.identity for host in self._discovery.listed}
        running = [role for role in self._workers() if role.ending is None]
        has_finished = any(r.ending and not r.failure and not r.is_retired for r in self._workers())
        if has_finished or all(role.progress.generation < 0 for role in running):
            for role in running:
                if role.is_latecomer and role.progress.generation < 0 and not role.is_retired:
                    self._retire(role)  # Nobody is left to take it in.
            return
        leaving = [r for r in running if r.agent.host.identity not in listed and not r.is_retired]
        # Only the running ranks have the state, so the last of them stay until others have it too.
        staying = [role for role in running if role not in leaving and not role.is_retired]
        for role in leaving if any(role.progress.generation >= 0 for role in staying) else ():
            self._output.terminal.tell(
                f"{role.agent.host} has left the discovery script's list, and so the job."
            )
            self._retire(role)
        taken = {role.agent.host.identity for role in running}
        free = [host for host in self._discovery.usable() if host.identity not in taken]
        for host in fill(free, self._order.max_ranks - sum(r.progress.alive for r in staying)):
            self._add_worker(self._fleet.add(host), is_latecomer=True)

    def _retire(self, role: Role) -> None:
        role.is_retired = True
        if role.agent.route:
            self._fleet.send(role.agent, "signal", number=signal.SIGTERM)
        else:
            self._on_end(role, Ending(0))

    def _ending(self) -> Ending:
        for role in self._roles.values():
            for label in role.labels:
                self._output.finish(label)
        ending = first_cause(self._failed, self._workers(), self._order.min_ranks > 0)
        if self._remark:
            ending = ending._replace(
                status=ending.status or 1, message=ending.message + self._remark
            )
        ending = self._own_cause or ending
        if (copies := self._recordings) is not None and copies.sizes:
            outcome = f"failed: {copies.problem}" if copies.problem else "is done"
            self._output.terminal.tell(
                f"Copying the hosts' recordings to {copies.folder} {outcome}."
            )
        self._output.repeat_last_words(ending.label)
        self._output.terminal.flush(_LAST_OUTPUT_SECONDS if self._was_signalled else None)
        return ending
