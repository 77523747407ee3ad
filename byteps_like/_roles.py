"""Starts the core in each of its roles, from the settings."""

from __future__ import annotations

import errno
import functools
import hashlib
import os
import socket
import sys
import uuid
from contextlib import suppress
from dataclasses import replace

from . import _facts, _network
from ._cores import read_processors
from ._errors import ConfigError, Error
from ._settings import Settings

try:
    from . import _core as core
except ImportError as error:
    raise ImportError(
        f"byteps_like in {os.path.dirname(__file__)} has no working compiled core. If that is a "
        "source checkout, run `pip install -e .` there, or start Python in another directory."
    ) from error

__all__ = [
    "core",
    "host_scheduler",
    "job_key",
    "join",
    "over_tcp",
    "report_early_failure",
    "serve",
    "start_local_scheduler",
    "start_scheduler",
]

_EARLY_FAILURE_PATIENCE = 5.0
_LEAST_MB_FOR_A_LANE = 4
_MANY_LOCAL_RANKS = 16
_KEY_ROUNDS = 20_000  # They slow down the guessing of a weak token from an overheard proof.

_processors = functools.cache(read_processors)


@functools.cache
def job_key(token: str) -> bytes:
    if not token:
        return b""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(token), b"byteps_like job", _KEY_ROUNDS)


@functools.cache
def _identity(pid: int) -> str:
    return f"{uuid.uuid4().hex}-{pid}"


def over_tcp(settings: Settings, ip: str) -> core.ControlAddress:
    return core.ControlAddress("tcp", f"{ip}:{settings.scheduler_port}", job_key(settings.token))


def _terms(settings: Settings) -> core.Terms:
    servers = settings.servers if settings.distributed else 0
    return core.Terms(
        settings.workers, servers, settings.van, settings.shared_memory, settings.min_ranks
    )


def _timeouts(settings: Settings, is_hosted: bool = False) -> core.Timeouts:
    return core.Timeouts(
        settings.timeout,
        settings.start_timeout,
        settings.stall_warning,
        settings.stall_timeout,
        is_hosted,
    )


def _lanes(settings: Settings) -> int:
    """One thread moves some tens of Gbit/s. On a worker, most cores belong to the model."""
    if settings.role == "server":
        return settings.server_threads or min(max(_processors().cpus_for_each(1) // 2, 1), 16)
    cpus = _processors().cpus_for_each(settings.local_size)
    return settings.worker_threads or min(max(cpus // 4, 1), 8)


def _van_problem(settings: Settings) -> str:
    lanes = _lanes(settings)
    uses_rdma = settings.distributed and settings.van not in ("", "tcp")
    if not uses_rdma or settings.rdma_memory_mb >= _LEAST_MB_FOR_A_LANE * lanes:
        return settings.van_problem
    return (
        f"BYTEPS_RDMA_MEMORY_MB is {settings.rdma_memory_mb}, but this role's {lanes} I/O threads "
        f"need {_LEAST_MB_FOR_A_LANE * lanes}."
    )


def _device_options(settings: Settings) -> core.DeviceOptions:
    memory = (settings.rdma_memory_mb << 20) // _lanes(settings)
    return core.DeviceOptions(
        settings.rdma_devices, settings.gid_index, settings.traffic_class, memory
    )


def _local_scheduler(settings: Settings, generation: int) -> core.ControlAddress:
    launch = settings.launch or f"port{settings.scheduler_port}"
    name = f"byteps_like-{os.geteuid()}-{launch}-{generation}"
    return core.ControlAddress("shm", name, job_key(settings.token))


def start_local_scheduler(settings: Settings, generation: int) -> core.Scheduler | None:
    """A job of one worker has no scheduler process: its first rank runs one on a thread."""
    if settings.distributed or settings.local_size == 1 or settings.local_rank != 0:
        return None
    address = _local_scheduler(settings, generation)
    try:
        return core.Scheduler(_terms(settings), address, _timeouts(settings), "")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise Error(f"Rank 0 {error.strerror}.") from None
        raise ConfigError(
            "Another process on this machine has BYTEPS_LOCAL_RANK=0. Start each job with "
            "`bps run` or `bpslaunch`, or give each its own DMLC_PS_ROOT_PORT."
        ) from None


def _member(settings: Settings, place: str, interface: bytes) -> core.Member:
    machine, process = _network.machine_identity(), _identity(os.getpid())
    if settings.role == "server":
        return core.Member(True, -1, -1, 0, 1, "", machine, place, process, interface)
    on_its_own = settings.local_size == 1 and settings.worker_id is None
    return core.Member(
        is_server=False,
        worker_id=-1 if settings.worker_id is None else settings.worker_id,
        rank=-1 if settings.global_rank is None else settings.global_rank,
        local_rank=settings.local_rank,
        local_size=settings.local_size,
        launch=settings.launch or (process if on_its_own else machine),
        machine=machine,
        place=place,
        process=process,
        interface=interface,
    )


def _lane_addresses(settings: Settings, address: str) -> list[str]:
    count = _lanes(settings)
    if not settings.port:
        return [f"{address}:0"] * count
    first = settings.port + (settings.local_rank * count if settings.role == "worker" else 0)
    if first + count > 1 << 16:
        raise ConfigError(f"DMLC_PORT is {settings.port}, which leaves too few ports above it.")
    return [f"{address}:{first + lane}" for lane in range(count)]


def join(
    settings: Settings, generation: int = 0, former: core.Node | None = None, resumes: bool = False
) -> core.Node:
    """Begin to join the job as a rank or a server. `generation` counts earlier jobs here.

    `former` is this process's node in the job's last generation. If it `resumes`, its settings
    give the size of the next.
    """
    if former is not None:
        former.wait_for_recess()  # This raises if the job has ended since.
        settings = replace(settings, start_timeout=settings.timeout)  # It was just there.
    core.set_log_level(getattr(core.Level, settings.log_level))
    place, address = socket.gethostname(), ""
    if settings.distributed or settings.local_size > _MANY_LOCAL_RANKS:
        _network.allow_many_sockets()
    if settings.distributed:
        scheduler_ip = _network.scheduler_address(settings)
        address = _network.own_address(settings, scheduler_ip)
        where = f"{scheduler_ip}:{settings.scheduler_port}"
        scheduler = over_tcp(settings, scheduler_ip)
        name = f"the scheduler at {where} (DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT)"
        place, lanes = f"{place}, {address}", _lane_addresses(settings, address)
    elif settings.local_size > 1:
        scheduler = _local_scheduler(settings, generation)
        name, lanes = f"worker rank 0 ({place})", [""] * _lanes(settings)
    else:
        scheduler, name, lanes = core.ControlAddress("", "", b""), "", []
    facts = _facts.gather(address, settings.van, _processors())
    member = _member(settings, place, os.fsencode(facts.interface))
    problem = _van_problem(settings)
    try:
        return core.Node(
            core.Application(_terms(settings), member, settings.timeout, problem, resumes),
            _timeouts(settings),
            scheduler,
            name,
            lanes,
            settings.launcher_pipe,
            _device_options(settings),
            facts.to_json(),
            list(map(os.fsencode, facts.counter_files)),
        )
    except OSError as error:
        raise _listening_error(error, "DMLC_PORT", "DMLC_NODE_HOST") from None


def _listening_error(error: OSError, port_variable: str, address_variable: str) -> Error:
    problem = f"This role {error.strerror}."
    if error.errno in (errno.EADDRINUSE, errno.EACCES):
        return ConfigError(f"{problem} Choose another {port_variable}.")
    return ConfigError(f"{problem} {address_variable} must be an address of this host.")


def start_scheduler(settings: Settings, is_hosted: bool = False) -> core.Scheduler:
    core.set_log_level(getattr(core.Level, settings.log_level))
    _network.allow_many_sockets()
    address = "0.0.0.0" if settings.listen_everywhere else _network.scheduler_address(settings)
    where = over_tcp(settings, address)
    try:
        return core.Scheduler(
            _terms(settings), where, _timeouts(settings, is_hosted), settings.van_problem
        )
    except OSError as error:
        raise _listening_error(
            error, "DMLC_PS_ROOT_PORT", "Unless DMLC_USE_KUBERNETES=1, DMLC_PS_ROOT_URI"
        ) from None


def host_scheduler(
    settings: Settings, port: int, everywhere: bool
) -> tuple[core.Scheduler, Settings]:
    """A launcher's own, on any free port if that is 0. The settings come back with the port."""
    scheduler = start_scheduler(
        replace(settings, scheduler_port=port, listen_everywhere=everywhere), is_hosted=True
    )
    return scheduler, replace(settings, scheduler_port=int(scheduler.address.rpartition(":")[2]))


def serve(settings: Settings) -> None:
    """Be the scheduler or a server until the job ends."""
    if settings.role == "worker":
        raise ConfigError("DMLC_ROLE must be server or scheduler to serve.")
    if not settings.distributed:
        print(
            f"byteps_like: DMLC_NUM_WORKER is 1, so the job needs no {settings.role}. "
            "BYTEPS_FORCE_DISTRIBUTED=1 on every role keeps it.",
            file=sys.stderr,
        )
        return
    if settings.role == "scheduler":
        start_scheduler(settings).wait_ended()
        return
    node = join(settings)
    node.wait_for_recess()
    while node.in_recess:
        former, node = node, join(settings, former=node)
        node.wait_for_recess()
        del former
    node.wait_ended()


def report_early_failure(settings: Settings, message: str) -> None:
    """Spare the other hosts the wait for a worker whose ranks will never join."""
    with suppress(ConfigError):
        address = _network.resolve("DMLC_PS_ROOT_URI", settings.scheduler_host)
        scheduler = over_tcp(settings, address)
        core.report_early_failure(scheduler, message, _EARLY_FAILURE_PATIENCE)
