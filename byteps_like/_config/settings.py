"""Every environment variable that a role reads, parsed and checked in one place."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from .._errors import ConfigError
from .cpu_lists import parse_cpus

T = TypeVar("T")


# A parser turns a variable's text into its value. If it cannot, it raises ValueError with what it
# would have accepted, in words that complete "X is 'text', but must be ...".
def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    """Return a parser for whole numbers in this range, both ends included."""

    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,19}", text) or not lowest <= int(text) <= highest:
            raise ValueError(f"a whole number from {lowest} to {highest}")
        return int(text)

    return parse


def seconds(lowest: float) -> Callable[[str], float]:
    """Return a parser for a time of at least `lowest` seconds."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not lowest <= value <= 1e9:
            raise ValueError(f"a number of seconds, at least {lowest:g}")
        return value

    return parse


def _one_of(meanings: Mapping[str, T]) -> Callable[[str], T]:
    def parse(text: str) -> T:
        if text.lower() not in meanings:
            raise ValueError("one of " + ", ".join(meanings))
        return meanings[text.lower()]

    return parse


def _host(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+|\[?[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*\]?", text):
        raise ValueError("a host name or an IP address, with no scheme and no port")
    return text.strip("[]")


def _device_list(text: str) -> str:
    if not re.fullmatch(r"[\w.:,*?^\[\] -]+", text, re.ASCII) or not text.strip(", "):
        raise ValueError("names of devices between commas, as in mlx5_0,mlx5_1:2 or ^mlx5_4")
    return text


def _cpus_by_rank(text: str) -> tuple[frozenset[int], ...]:
    with suppress(ValueError):
        if all(lists := tuple(map(parse_cpus, text.split(":")))):
            return lists
    raise ValueError("each local rank's CPUs between colons, as in 1,4-5:20-25")


_switch = _one_of({"0": False, "1": True, "false": False, "true": True})
_port = whole_number(1, 65535)
_role = _one_of({name: name for name in ("worker", "server", "scheduler")})
_lossless = _one_of({"auto": "auto", "on": "on", "off": "off", "1": "on", "0": "off"})
_local_stage = _one_of({name: name for name in ("auto", "nccl", "gloo", "off")})
_VANS = {
    "0": "tcp",
    "zmq": "tcp",
    "multivan": "tcp",
    "1": "verbs",
    "ibverbs": "verbs",
    "fabric": "fabric",
}
_log_level = _one_of(
    {"trace": "INFO", "debug": "INFO", "info": "INFO", "warning": "WARNING"}
    | {"error": "SILENT", "fatal": "SILENT"}
)


def read_variable(
    environ: Mapping[str, str], name: str, parse: Callable[[str], T], default: T
) -> T:
    """Return a variable's value, or `default` if it is unset or empty. Raises ConfigError."""
    text = environ.get(name, "").strip()
    try:
        return parse(text) if text else default
    except ValueError as error:
        raise ConfigError(f"{name} is {text!r}, but must be {error}.", variable=name) from None


def _variable(
    name: str, parse: Callable[[str], object], default: object = None, is_secret: bool = False
) -> Any:
    return field(default=default, repr=not is_secret, metadata={"name": name, "parse": parse})


def folder_beside(trace: str | Path) -> Path:
    """Return the folder for the recordings from which the file `trace` is made."""
    return Path(f"{trace}.recordings")


@dataclass(frozen=True)
class Settings:
    """A role's settings. Each field names its variable, its parser and its default.

    The manual's page on the variables explains them, and a test checks that page against these.
    """

    role: str = _variable("DMLC_ROLE", _role, "worker")
    workers: int = _variable("DMLC_NUM_WORKER", whole_number(1, 1 << 16), 1)
    servers: int = _variable("DMLC_NUM_SERVER", whole_number(0, 1 << 16), 0)
    scheduler_host: str = _variable("DMLC_PS_ROOT_URI", _host, "")
    scheduler_port: int = _variable("DMLC_PS_ROOT_PORT", _port, 0)
    worker_id: int | None = _variable("DMLC_WORKER_ID", whole_number(0, 1 << 16))
    local_size: int = _variable("BYTEPS_LOCAL_SIZE", whole_number(1, 4096), 1)
    local_rank: int = _variable("BYTEPS_LOCAL_RANK", whole_number(0, 4095), 0)
    global_rank: int | None = _variable("BYTEPS_GLOBAL_RANK", whole_number(0, 1 << 30))
    force_distributed: bool = _variable("BYTEPS_FORCE_DISTRIBUTED", _switch, False)
    min_ranks: int = _variable("BYTEPS_MIN_RANKS", whole_number(1, 1 << 30), 0)
    replaces_backends: bool = _variable("BYTEPS_DDP", _switch, False)
    token: str = _variable("BYTEPS_JOB_TOKEN", str, "", is_secret=True)
    encrypts: bool = _variable("BYTEPS_ENCRYPT", _switch, True)

    van_choice: str = _variable("DMLC_ENABLE_RDMA", str, "0")
    shared_memory: bool = _variable("BYTEPS_ENABLE_IPC", _switch, True)
    node_host: str = _variable("DMLC_NODE_HOST", _host, "")
    interface: str = _variable("DMLC_INTERFACE", str, "")
    port: int = _variable("DMLC_PORT", whole_number(0, 65535), 0)
    listen_everywhere: bool = _variable("DMLC_USE_KUBERNETES", _switch, False)

    rdma_devices: str = _variable("BYTEPS_RDMA_DEVICES", _device_list, "")
    gid_index: int = _variable("BYTEPS_RDMA_GID_INDEX", whole_number(0, 255), -1)
    traffic_class: int = _variable("BYTEPS_RDMA_TRAFFIC_CLASS", whole_number(0, 255), 0)
    service_level: int = _variable("BYTEPS_RDMA_SERVICE_LEVEL", whole_number(0, 15), 0)
    partition_index: int = _variable("BYTEPS_RDMA_PKEY_INDEX", whole_number(0, 65535), 0)
    separate_rails: bool = _variable("BYTEPS_RDMA_SEPARATE_RAILS", _switch, False)
    rdma_memory_mb: int | None = _variable("BYTEPS_RDMA_MEMORY_MB", whole_number(4, 1 << 20))

    timeout: float = _variable("BYTEPS_TIMEOUT", seconds(1), 60.0)
    start_timeout: float = _variable("BYTEPS_START_TIMEOUT", seconds(1), 600.0)
    stall_warning: float = _variable("BYTEPS_STALL_WARNING", seconds(0), 60.0)
    stall_timeout: float = _variable("BYTEPS_STALL_TIMEOUT", seconds(0), 1800.0)
    grace_period: float = _variable("BYTEPS_GRACE_PERIOD", seconds(0), 30.0)

    worker_threads: int | None = _variable("BYTEPS_IO_THREADS", whole_number(1, 64))
    server_threads: int | None = _variable("BYTEPS_SERVER_ENGINE_THREAD", whole_number(1, 64))
    pins_cores: bool = _variable("BYTEPS_NUMA_ON", _switch, True)
    hyperthreads: bool = _variable("BYTEPS_MULTITHREADED_CPU", _switch, True)
    core_quota: int = _variable("BYTEPS_NUMA_DEFAULT_QUOTA", whole_number(0, 1 << 16), 0)
    root_quota: int = _variable("BYTEPS_NUMA_ROOT_QUOTA", whole_number(0, 1 << 16), 0)
    visible_cores: tuple[frozenset[int], ...] = _variable(
        "BYTEPS_VISIBLE_CPU_CORES", _cpus_by_rank, ()
    )
    avoided_cpus: frozenset[int] = _variable("BYTEPS_CPU_BLACKLIST", parse_cpus, frozenset())
    log_level: str | None = _variable("BYTEPS_LOG_LEVEL", _log_level)

    local_stage: str = _variable("BYTEPS_LOCAL_STAGE", _local_stage, "auto")
    pinned_memory_mb: int = _variable("BYTEPS_PINNED_MEMORY_MB", whole_number(1, 1 << 20), 256)

    lossless: str = _variable("BYTEPS_LOSSLESS", _lossless, "auto")
    partition_bytes: int = _variable("BYTEPS_PARTITION_BYTES", whole_number(64, 1 << 40), 4096000)
    min_compress_bytes: int = _variable(
        "BYTEPS_MIN_COMPRESS_BYTES", whole_number(0, 1 << 40), 65536
    )
    is_async: bool = _variable("BYTEPS_ENABLE_ASYNC", _switch, False)
    staleness: int | None = _variable("BYTEPS_ASYNC_STALENESS", whole_number(0, 1 << 30))
    table_memory_mb: int = _variable("BYTEPS_TABLE_MEMORY_MB", whole_number(1, 1 << 40), 0)

    trace_on: bool = _variable("BYTEPS_TRACE_ON", _switch, False)
    trace_dir: str = _variable("BYTEPS_TRACE_DIR", str, "trace")
    trace_start: int = _variable("BYTEPS_TRACE_START_STEP", whole_number(1, 1 << 62), 10)
    trace_end: int = _variable("BYTEPS_TRACE_END_STEP", whole_number(2, 1 << 62), 20)
    horovod_timeline: str = _variable("HOROVOD_TIMELINE", str, "")

    # From a launcher to its ranks.
    launch: str = _variable("_BYTEPS_LAUNCH", str, "")
    launcher_pipe: str = _variable("_BYTEPS_LAUNCHER_PIPE", str, "")

    @property
    def distributed(self) -> bool:
        """Whether the roles talk over the network, rather than all being ranks of one worker."""
        return self.workers > 1 or self.force_distributed or self.min_ranks > 0

    @property
    def timeline_file(self) -> str:
        """The trace that HOROVOD_TIMELINE asks for. DYNAMIC only allows start_timeline()."""
        return "" if self.horovod_timeline == "DYNAMIC" else self.horovod_timeline

    @property
    def recordings(self) -> Path | None:
        """The folder for recordings, if the variables ask for a timeline."""
        if self.timeline_file:
            return folder_beside(self.timeline_file)
        return Path(self.trace_dir) if self.trace_on else None

    @property
    def van(self) -> str:
        """The name of the chosen van, or empty if DMLC_ENABLE_RDMA names none."""
        return _VANS.get(self.van_choice.lower(), "")

    @property
    def van_problem(self) -> str:
        """What is wrong with DMLC_ENABLE_RDMA, or empty.

        A role of a distributed job sends this to the scheduler, so that all roles fail with it.
        """
        if self.van:
            return ""
        return (
            f"DMLC_ENABLE_RDMA is {self.van_choice!r}, which is no van. Set it to 0 for TCP, to 1 "
            "or ibverbs for InfiniBand and RoCE, or to fabric for EFA."
        )


VARIABLES = {entry.name: entry.metadata["name"] for entry in fields(Settings)}

# From a launcher that cannot know rank 0's host: what it has set MASTER_ADDR:MASTER_PORT to.
GUESSED_MASTER = "_BYTEPS_GUESSED_MASTER"
# From a rank to its child processes.
RANK_OF_PARENT = "_BYTEPS_RANK_OF_PARENT"
# These say which job a process is in, and where. Whoever starts a new job must not pass them on.
OF_ONE_JOB = (
    "DMLC_ROLE",
    "DMLC_NUM_WORKER",
    "DMLC_NUM_SERVER",
    "DMLC_WORKER_ID",
    "DMLC_PS_ROOT_URI",
    "DMLC_PS_ROOT_PORT",
    "BYTEPS_GLOBAL_RANK",
    "BYTEPS_LOCAL_RANK",
    "BYTEPS_LOCAL_SIZE",
    RANK_OF_PARENT,
)

# Ignoring these would give the user something other than what they asked for.
UNSUPPORTED = {
    "DMLC_ENABLE_UCX": "UCX van",
}


# Horovod's variables, which count where ours is not set.
ALIASES = {
    "HOROVOD_LOG_LEVEL": ("BYTEPS_LOG_LEVEL",),
    "HOROVOD_STALL_CHECK_TIME_SECONDS": ("BYTEPS_STALL_WARNING",),
    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": ("BYTEPS_STALL_TIMEOUT",),
    "HOROVOD_STALL_CHECK_DISABLE": ("BYTEPS_STALL_WARNING", "BYTEPS_STALL_TIMEOUT"),
}


def _read_field(environ: Mapping[str, str], entry: Field[Any]) -> Any:
    name, parse, value = entry.metadata["name"], entry.metadata["parse"], entry.default
    for alias in (alias for alias, names in ALIASES.items() if name in names):
        if not alias.endswith("_DISABLE"):
            value = read_variable(environ, alias, parse, value)
        elif read_variable(environ, alias, _switch, False):
            value = 0.0
    return read_variable(environ, name, parse, value)


def setting(name: str) -> Any:
    """Read one field of `Settings` from the environment, for objects made before `init()`."""
    return _read_field(os.environ, Settings.__dataclass_fields__[name])


def read_some(environ: Mapping[str, str], *names: str) -> Settings:
    """Read only these fields, for a process that is no role. The others keep their defaults."""
    entries = Settings.__dataclass_fields__
    return Settings(**{name: _read_field(environ, entries[name]) for name in names})


def read_settings(environ: Mapping[str, str]) -> Settings:
    """Read and check all settings. Raises a ConfigError that names the variable and the fix."""
    settings = Settings(**{entry.name: _read_field(environ, entry) for entry in fields(Settings)})
    given = {name for name, value in environ.items() if value.strip()}
    _check_complete(settings, given)
    _check_consistent(settings)
    check_features_fit(environ)
    for name, feature in UNSUPPORTED.items():
        if name in given and environ[name].strip().lower() not in ("0", "false"):
            raise ConfigError(
                f"{name} is set, but this version has no {feature}. Unset it.", variable=name
            )
    return settings


def _check_complete(settings: Settings, given: set[str]) -> None:
    def require(name: str, meaning: str) -> None:
        if name not in given:
            raise ConfigError(f"{name} is not set. Set it to {meaning}.", variable=name)

    # Without this, each host of a job that forgot the variable would train alone, in silence.
    if given & {"DMLC_ROLE", "DMLC_PS_ROOT_URI", "DMLC_WORKER_ID"}:
        require("DMLC_NUM_WORKER", "the number of worker hosts")
    if settings.distributed:
        require("DMLC_PS_ROOT_URI", "the scheduler's host name or address")
        require("DMLC_PS_ROOT_PORT", "the scheduler's port")
    if "BYTEPS_LOCAL_RANK" in given:
        require("BYTEPS_LOCAL_SIZE", "the number of ranks on this worker")


def _check_consistent(settings: Settings) -> None:
    def below(small: str, large: str) -> None:
        value, limit = getattr(settings, small), getattr(settings, large)
        if value is not None and value >= limit:
            raise ConfigError(
                f"{VARIABLES[small]} is {value}, but must be below {VARIABLES[large]}={limit}.",
                variable=VARIABLES[small],
            )

    if settings.role == "worker":
        below("worker_id", "workers")
        below("local_rank", "local_size")
    if settings.trace_on:
        below("trace_start", "trace_end")
    if settings.role == "server" and settings.distributed and settings.servers == 0:
        raise ConfigError(
            "DMLC_ROLE is server, but DMLC_NUM_SERVER is 0 or not set.", variable="DMLC_ROLE"
        )
    if settings.van_problem and not settings.distributed:
        raise ConfigError(settings.van_problem, variable="DMLC_ENABLE_RDMA")


def check_features_fit(environ: Mapping[str, str]) -> None:
    """Refuse two features that cannot work together, rather than leave one of them out.

    The job's size does not count, since under an external launcher it is not yet known.
    """
    settings = read_some(environ, "replaces_backends", "min_ranks", "van_choice")
    if settings.replaces_backends and settings.min_ranks:
        raise ConfigError(
            "BYTEPS_DDP (--ddp) does not work with BYTEPS_MIN_RANKS (--min-np), since a group of "
            "torch.distributed cannot change its size. Use torchrun's restarts, or wrap the "
            "optimizer and use elastic.run.",
            variable="BYTEPS_DDP",
        )
    asks_for_encryption = read_variable(environ, "BYTEPS_ENCRYPT", _switch, False)
    if asks_for_encryption and settings.van in ("verbs", "fabric"):
        raise ConfigError(
            f"BYTEPS_ENCRYPT is 1, but with DMLC_ENABLE_RDMA={settings.van_choice} tensors cannot "
            "be encrypted. Use TCP, or unset BYTEPS_ENCRYPT to encrypt only the job's TCP traffic.",
            variable="BYTEPS_ENCRYPT",
        )
