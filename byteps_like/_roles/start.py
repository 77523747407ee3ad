"""Starts the core as a rank, a server or a scheduler, from the settings."""

from __future__ import annotations

import enum
import errno
import functools
import hashlib
import os
import socket
import uuid
from contextlib import suppress
from dataclasses import replace

from .._config.settings import Settings
from .._config.token import job_token
from .._errors import ConfigError, Error, PeerLostError, StallError
from .._host import info, network
from .._host.io_threads import io_thread_count, rdma_memory_mb
from .._host.processors import memory_limit, read_processors
from .._native import core
from . import core_log

_EARLY_FAILURE_SECONDS = 5.0
_MIN_MB_PER_IO_THREAD = 4
_MANY_LOCAL_RANKS = 16  # More than these may need more descriptors than the default limit.
# They slow down the guessing of a weak token by somebody who has posed as a role of the job.
_KEY_ITERATIONS = 20_000

_processors = functools.cache(read_processors)


@functools.cache
def job_key(token: str) -> bytes:
    """Derive from the job's token the key that both ends of each link must know."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(token), b"byteps_like job", _KEY_ITERATIONS)


@functools.cache
def _process_id(pid: int) -> str:
    """An id that this process keeps through all generations. A forked child gets another."""
    return f"{uuid.uuid4().hex}-{pid}"


def over_tcp(settings: Settings, ip: str) -> core.ControlAddress:
    """The scheduler's address at `ip`. It has a key even on loopback, which other users reach."""
    security = core.Security(key=job_key(job_token(settings)), encrypts=settings.encrypts)
    return core.ControlAddress("tcp", f"{ip}:{settings.scheduler_port}", security)


def _job_config(settings: Settings) -> core.JobConfig:
    servers = settings.servers if settings.distributed else 0
    return core.JobConfig(
        workers=settings.workers,
        servers=servers,
        van=settings.van,
        shared_memory=settings.shared_memory,
        min_ranks=settings.min_ranks,
    )


def _timeouts(settings: Settings, is_hosted: bool = False) -> core.Timeouts:
    return core.Timeouts(
        peer=settings.timeout,
        start=settings.start_timeout,
        stall_warning=settings.stall_warning,
        stall=settings.stall_timeout,
        starts_with_a_rank=is_hosted,
    )


def _uses_rdma(settings: Settings) -> bool:
    return settings.distributed and settings.van not in ("", "tcp")


def _van_problem(settings: Settings) -> str:
    """Why this role cannot use its van, or "". The role still registers, to tell the others."""
    threads = io_thread_count(settings, _processors())
    if (
        not _uses_rdma(settings)
        or rdma_memory_mb(settings, _processors()) >= _MIN_MB_PER_IO_THREAD * threads
    ):
        return settings.van_problem
    return (
        f"BYTEPS_RDMA_MEMORY_MB is {settings.rdma_memory_mb}, but this role's {threads} I/O "
        f"threads need {_MIN_MB_PER_IO_THREAD * threads}."
    )


def _device_options(settings: Settings) -> core.DeviceOptions:
    is_worker = settings.role == "worker"
    memory = rdma_memory_mb(settings, _processors()) << 20
    return core.DeviceOptions(
        devices=settings.rdma_devices,
        gid_index=settings.gid_index,
        traffic_class=settings.traffic_class,
        service_level=settings.service_level,
        partition_index=settings.partition_index,
        separate_rails=settings.separate_rails,
        memory_bytes=memory // io_thread_count(settings, _processors()),
        process=settings.local_rank if is_worker else 0,
        processes=settings.local_size if is_worker else 1,
    )


def _local_scheduler_address(settings: Settings, generation: int) -> core.ControlAddress:
    """Only the same user can connect to this address, so it needs no token."""
    launch = settings.launch or f"port{settings.scheduler_port}"
    name = f"byteps_like-{os.geteuid()}-{launch}-{generation}"
    key = job_key(settings.token) if settings.token else b""
    return core.ControlAddress("shm", name, core.Security(key=key))


def start_local_scheduler(settings: Settings, generation: int) -> core.Scheduler | None:
    """Start the scheduler of a job of one worker, on a thread of rank 0. Others get None."""
    if settings.distributed or settings.local_size == 1 or settings.local_rank != 0:
        return None
    address = _local_scheduler_address(settings, generation)
    network.allow_many_sockets(settings.local_size > _MANY_LOCAL_RANKS)
    try:
        return core.Scheduler(
            job=_job_config(settings), address=address, timeouts=_timeouts(settings), problem=""
        )
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise Error(f"Rank 0 {error.strerror}.") from None
        raise ConfigError(
            "Another process on this machine has BYTEPS_LOCAL_RANK=0. Start each job with "
            "`bps run` or `bpslaunch`, or give each its own DMLC_PS_ROOT_PORT."
        ) from None


def _member(settings: Settings, location: str, interface: bytes, local_stage: str) -> core.Member:
    """Describe this process to the scheduler, which assigns the numbers that are -1."""
    machine, process = network.machine_identity(), _process_id(os.getpid())
    if settings.role == "server":
        return core.Member(
            is_server=True,
            worker_id=-1,
            rank=-1,
            local_rank=0,
            local_size=1,
            launch="",
            machine=machine,
            location=location,
            process=process,
            interface=interface,
        )
    on_its_own = settings.local_size == 1 and settings.worker_id is None
    processors = _processors()
    return core.Member(
        is_server=False,
        worker_id=-1 if settings.worker_id is None else settings.worker_id,
        rank=-1 if settings.global_rank is None else settings.global_rank,
        local_rank=settings.local_rank,
        local_size=settings.local_size,
        launch=settings.launch or (process if on_its_own else machine),
        machine=machine,
        location=location,
        process=process,
        interface=interface,
        first_cpu=min(processors.cpus),
        cpus=len(processors.cpus) if processors.quota >= settings.local_size else 0,
        local_stage=local_stage,
    )


class _Listener(enum.Enum):
    """What listens in a role's process, in the order in which they take ports from DMLC_PORT."""

    IO_THREAD = enum.auto()
    HOLDER = enum.auto()  # There are as many of these as I/O threads.
    DEPUTY = enum.auto()


def _listen_addresses(settings: Settings, address: str, listener: _Listener) -> list[str]:
    """Where this process's listeners of one kind listen.

    That is on any free ports, or on consecutive ones from DMLC_PORT. All ranks of a worker take
    their ports of one kind before any takes those of the next.
    """
    threads = io_thread_count(settings, _processors())
    count = 1 if listener is _Listener.DEPUTY else threads
    if not address:
        return [""] * count
    if not settings.port:
        return [f"{address}:0"] * count
    is_worker = settings.role == "worker"
    earlier_kinds = list(_Listener).index(listener)
    first = settings.port + earlier_kinds * threads * (settings.local_size if is_worker else 1)
    first += count * (settings.local_rank if is_worker else 0)
    if first + count > 1 << 16:
        raise ConfigError(f"DMLC_PORT is {settings.port}, which leaves too few ports above it.")
    return [f"{address}:{first + i}" for i in range(count)]


def _deputy(settings: Settings, address: str, scheduler: core.ControlAddress) -> core.Deputy:
    """The thread that can take over from a lost scheduler."""
    return core.Deputy(
        scheduler=scheduler,
        listen_address=_listen_addresses(settings, address, _Listener.DEPUTY)[0],
        signpost_address=f"{address}:{settings.scheduler_port}",
        process=_process_id(os.getpid()),
        timeouts=_timeouts(settings),
    )


def _table_memory(settings: Settings) -> int:
    """The most bytes for this process's rows. The core also watches the host's free memory."""
    if settings.table_memory_mb:
        return settings.table_memory_mb << 20
    share = 0.8 if settings.role == "server" else 0.5 / settings.local_size
    return int(min(share * memory_limit(), 1 << 62))


def _holders(settings: Settings, address: str, scheduler: core.ControlAddress) -> core.Holders:
    """The threads that can hold tables. They start only if the job has one."""
    return core.Holders(
        van=settings.van if address else "",
        timeout=settings.timeout,
        devices=_device_options(settings),
        scheduler=scheduler,
        listen_addresses=_listen_addresses(settings, address, _Listener.HOLDER),
        memory_limit=_table_memory(settings),
    )


@network.explaining_descriptor_limit("This role")
def start_node(
    settings: Settings,
    generation: int = 0,
    former: core.Node | None = None,
    resumes: bool = False,
    holders: core.Holders | None = None,
    local_stage: str = "",
) -> core.Node:
    """Start a rank's or a server's node, which registers with the scheduler in the background.

    Args:
        settings: This role's settings.
        generation: How many generations this process has been in, of any job. It keeps the
            addresses of local schedulers apart.
        former: This process's node in the job's last generation, if there was one.
        resumes: Whether `settings` give the next generation's size, as they do after `resume()`.
        holders: Those of this process's last node in the job, which may have rows.
        local_stage: The library with which this rank can reduce inside its host, if any.
    """
    if former is not None:
        former.wait_for_regrouping()  # This raises if the job has ended since.
        # The scheduler answered a moment ago, so there is no need to wait long for it.
        settings = replace(settings, start_timeout=settings.timeout)
    else:
        core_log.apply_level(settings)
    location, address = socket.gethostname(), ""
    network.allow_many_sockets(settings.distributed or settings.local_size > _MANY_LOCAL_RANKS)
    if _uses_rdma(settings):
        network.allow_locked_memory()
    if settings.distributed:
        scheduler_ip = network.scheduler_address(settings)
        address = network.own_address(settings, scheduler_ip)
        where = f"{scheduler_ip}:{settings.scheduler_port}"
        scheduler = over_tcp(settings, scheduler_ip)
        name = f"the scheduler at {where} (DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT)"
        location = f"{location}, {address}"
        endpoints = _listen_addresses(settings, address, _Listener.IO_THREAD)
    elif settings.local_size > 1:
        scheduler = _local_scheduler_address(settings, generation)
        name = f"worker rank 0 ({location})"
        endpoints = _listen_addresses(settings, "", _Listener.IO_THREAD)
    else:
        scheduler, name, endpoints = core.ControlAddress("", "", core.Security()), "", []
    facts = info.gather(address, settings.van, _processors())
    member = _member(settings, location, os.fsencode(facts.interface), local_stage)
    registration = core.Registration(
        job=_job_config(settings),
        member=member,
        timeout=settings.timeout,
        problem=_van_problem(settings),
        resumes=resumes,
    )
    try:
        deputy = former.deputy if former is not None else None
        if deputy is None and settings.distributed:
            deputy = _deputy(settings, address, scheduler)
        return core.Node(
            registration=registration,
            timeouts=_timeouts(settings),
            scheduler=scheduler,
            scheduler_name=name,
            listen_addresses=endpoints,
            lossless=getattr(core.Lossless, settings.lossless),
            launcher_pipe=settings.launcher_pipe,
            devices=_device_options(settings),
            facts=facts.to_json(),
            counter_files=list(map(os.fsencode, facts.counter_files)),
            holders=holders or _holders(settings, address, scheduler),
            deputy=deputy,
        )
    except OSError as error:
        raise _listening_error(error, "DMLC_PORT", "DMLC_NODE_HOST") from None


def _listening_error(error: OSError, port_variable: str, address_variable: str) -> Error:
    problem = f"This role {error.strerror}."
    if error.errno in (errno.EADDRINUSE, errno.EACCES):
        return ConfigError(f"{problem} Choose another {port_variable}.")
    return ConfigError(f"{problem} {address_variable} must be an address of this host.")


def _listening_address(settings: Settings) -> str:
    """The IP address on which the scheduler listens."""
    if not settings.listen_everywhere:
        address = network.scheduler_address(settings)
        if not network.is_own_name(settings.scheduler_host, address):
            return address
    return network.every_address()


def start_scheduler(settings: Settings, is_hosted: bool = False) -> core.Scheduler:
    """Start a scheduler that listens on TCP, on a thread of this process.

    If it `is_hosted` by a launcher, BYTEPS_START_TIMEOUT counts from the first rank's arrival.
    """
    core_log.apply_level(settings)
    network.allow_many_sockets()
    where = over_tcp(settings, _listening_address(settings))
    try:
        return core.Scheduler(
            job=_job_config(settings),
            address=where,
            timeouts=_timeouts(settings, is_hosted),
            problem=settings.van_problem,
        )
    except OSError as error:
        raise _listening_error(
            error, "DMLC_PS_ROOT_PORT", "Unless DMLC_USE_KUBERNETES=1, DMLC_PS_ROOT_URI"
        ) from None


def check_resources(scheduler: core.Scheduler) -> None:
    """Raise if a launcher's scheduler has run out of descriptors, memory or threads.

    Such a scheduler may be unable to tell any role. The job's other failures reach the launcher
    through its ranks.
    """
    with suppress(ConfigError, PeerLostError, StallError):
        scheduler.check()


def host_scheduler(
    settings: Settings, port: int, everywhere: bool
) -> tuple[core.Scheduler, Settings]:
    """Start a launcher's scheduler on `port`, or on any free port if that is 0.

    Returns:
        The scheduler, and the settings with the port on which it listens.
    """
    scheduler = start_scheduler(
        replace(settings, scheduler_port=port, listen_everywhere=everywhere), is_hosted=True
    )
    return scheduler, replace(settings, scheduler_port=int(scheduler.address.rpartition(":")[2]))


def report_early_failure(settings: Settings, message: str) -> None:
    """Fail the job for a worker whose ranks will never register, so that no other host waits."""
    with suppress(ConfigError):
        address = network.resolve("DMLC_PS_ROOT_URI", settings.scheduler_host)
        scheduler = over_tcp(settings, address)
        core.report_early_failure(scheduler, message, _EARLY_FAILURE_SECONDS)
