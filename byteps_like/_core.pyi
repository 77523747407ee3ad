"""The interface of the compiled core, which `ps_core/binding` implements."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Kind(enum.Enum):
    """What an operation does. ROWS sums some rows of a table. ACCESS is to slots."""

    ALLREDUCE = 0
    REDUCESCATTER = 1
    ROWS = 2
    BROADCAST = 3
    ALLGATHER = 4
    ALLTOALL = 5
    JOIN = 6
    ACCESS = 9

class Op(enum.Enum):
    """How a reduction combines the ranks' values."""

    SUM = 0
    AVERAGE = 1
    MIN = 2
    MAX = 3
    PRODUCT = 4
    BAND = 6
    BOR = 7
    BXOR = 8

class Method(enum.Enum):
    """The lossy compressors. There is a member for each name in the core's `kMethodNames`."""

    none = 0

class Access(enum.Enum):
    """What to do with a slot."""

    READ = 3
    WRITE = 4
    DROP = 5

class Field(enum.Enum):
    """Which of a partition's slots is meant."""

    ERROR = 0
    MOMENTUM = 1
    PROGRESS = 2

class Coding:
    """A lossy compressor's settings. `ps_core/coding/chunk_spec.h` explains the fields."""

    method: Method
    k: float
    scaling: bool
    natural: bool
    l2: bool
    seed: int
    ef: bool
    momentum: float
    threshold: float
    partition_bytes: int
    least_bytes: int
    serial: int
    @property
    def problem(self) -> str:
        """What is wrong with the settings, or "" if nothing is."""

class JobConfig:
    def __init__(
        self, *, workers: int, servers: int, van: str, shared_memory: bool, min_ranks: int
    ) -> None: ...

class Timeouts:
    def __init__(
        self,
        *,
        peer: float,
        start: float,
        stall_warning: float,
        stall: float,
        starts_with_a_rank: bool,
    ) -> None: ...

class DeviceOptions:
    def __init__(
        self,
        *,
        devices: str,
        gid_index: int,
        traffic_class: int,
        service_level: int,
        partition_index: int,
        separate_rails: bool,
        memory_bytes: int,
        process: int,
        processes: int,
    ) -> None: ...

class Lossless:
    """The values of BYTEPS_LOSSLESS."""

    auto: Lossless
    on: Lossless
    off: Lossless

class Security:
    def __init__(self, *, key: bytes = b"", encrypts: bool = True, job_tag: int = 0) -> None: ...

class ControlAddress:
    def __init__(self, van: str, address: str, security: Security) -> None: ...

class MessengerEvent:
    link: int
    is_closed: bool
    text: str  # The message, or why the link has closed.
    advice: str | None  # What the user must do, if the two ends' settings have kept them apart.

class Messenger:
    """Links of the TCP van, each known by a number. They move only during `poll`."""

    def __init__(self, security: Security, timeout: float) -> None: ...
    def listen(self, where: str, /) -> str: ...
    def connect(self, address: str, /) -> int: ...
    def send(self, link: int, text: str, /) -> None: ...
    def poll(self, seconds: float, /) -> list[MessengerEvent]: ...

class Deputy:
    """The thread that can take over from a lost scheduler. It stops with its last node."""

    def __init__(
        self,
        *,
        scheduler: ControlAddress,
        listen_address: str,
        signpost_address: str,
        process: str,
        timeouts: Timeouts,
    ) -> None: ...

class Member:
    def __init__(
        self,
        *,
        is_server: bool,
        worker_id: int,
        rank: int,
        local_rank: int,
        local_size: int,
        launch: str,
        machine: str,
        location: str,
        process: str,
        interface: bytes,
        first_cpu: int = 0,
        cpus: int = 0,
        local_stage: str = "",
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def local_size(self) -> int: ...
    @property
    def is_latecomer(self) -> bool: ...

class Registration:
    def __init__(
        self, *, job: JobConfig, member: Member, timeout: float, problem: str, resumes: bool
    ) -> None: ...

class Group:
    """Some ranks, and how they are spread over the hosts."""

class ResultMemory:
    """A result that the core has allocated."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

class Part(enum.Enum):
    """A local stage makes several operations of one call. Reports count only its ticket."""

    WHOLE = 0
    TICKET = 1
    SHARD = 2
    OTHER = 3

class Claims:
    """Keeps other operations from using some memory, for as long as this object lives."""

class Pending:
    """The operation on one tensor. It keeps that tensor's memory alive."""

    def poll(self) -> bool:
        """Return whether the operation has ended."""

    def wait(self) -> None:
        """Wait for the end, and let other operations use the memory. Only this raises its error."""

    def release_memory(self) -> None:
        """Let other operations use the memory, though this one may not have ended."""

    def wait_unless_deadlocked(self) -> bool:
        """Wait for the end. Return False if a missing rank waits for something else or has left."""

    def withdraw(self) -> bool:
        """End the operation without the other ranks. If it has matched, wait and return False."""

    def supply(self, bytes: int, /) -> None:
        """Say how many bytes of a staged input are ready."""

    def stall_only_if_awaited(self) -> None:
        """Count the time towards a stall from the first wait, and not from the submission."""

    def extend_stall_limit(self, seconds: float, /) -> None:
        """Let the operation wait so long for other ranks, even if BYTEPS_STALL_TIMEOUT is less."""

    def mark_needed(self) -> None:
        """Count the operation as awaited. It does nothing after `stall_only_if_awaited`."""

    def follow(self, callback_id: int, /) -> None:
        """Have `Node.next_completions` report the progress under this id, which is not 0."""

    def take_memory(self) -> ResultMemory | None:
        """Return the result, or None if it went into the given output."""

    def take_rows(self) -> tuple[ResultMemory, ResultMemory]:
        """Return the ids of the merged rows in rising order, and their values."""

    @property
    def has_failed(self) -> bool: ...
    @property
    def compressed_elements(self) -> int:
        """The tensor's number of elements, or 0 if no lossy compressor works on it."""

    @property
    def partition_elements(self) -> int:
        """The number of elements that are compressed as one, or 0 likewise."""

    @property
    def result_bytes(self) -> int: ...
    @property
    def received(self) -> list[int]:
        """The rows from each rank in a gather or an alltoall, or this rank's in a reducescatter."""

class Node:
    def __init__(
        self,
        *,
        registration: Registration,
        timeouts: Timeouts,
        scheduler: ControlAddress,
        scheduler_name: str,
        listen_addresses: list[str],
        launcher_pipe: str,
        devices: DeviceOptions,
        facts: str,
        counter_files: list[bytes],
        lossless: Lossless,
        holders: Holders,
        deputy: Deputy | None,
    ) -> None: ...
    @property
    def deputy(self) -> Deputy | None: ...
    def wait_started(self, own: Scheduler | None = None) -> None:
        """Wait until the job runs, or raise its failure or that of the process's `own` scheduler.

        This wait and the next two also return if the job is already at a later stage.
        """

    def wait_for_regrouping(self) -> None: ...
    def wait_ended(self) -> None: ...
    def keep_tensors_in(self, memory: NDArray[Any], /) -> None:
        """Say that tensors will lie in this array, so that an RDMA van can register it once."""

    def finish(self) -> None: ...
    def suspend(self) -> None: ...
    def check_open(self) -> None:
        """Raise what `submit` would, if this generation has ended or the rank has finished."""

    @property
    def is_regrouping(self) -> bool:
        """Whether the job goes on after this generation. Keep the node until the next begins."""

    @property
    def has_finished_peer(self) -> bool:
        """Whether some rank of this generation has finished or suspended."""

    @property
    def regrouping_cause(self) -> bytes: ...
    @property
    def has_newcomers(self) -> bool: ...
    def abandon(self, what_happened: str, /) -> None: ...
    def announce_next_exchange(self) -> None: ...
    @property
    def member(self) -> Member: ...
    @property
    def ranks(self) -> int: ...
    @property
    def hosts(self) -> int: ...
    @property
    def shares(self) -> list[float]:
        """The part of a sum that each worker host takes, then each server, on equal links."""

    @property
    def ranks_by_host(self) -> list[list[int]]: ...
    @property
    def local_stages(self) -> set[str]:
        """The values that the ranks have given as `Member.local_stage`."""

    @property
    def generation(self) -> int: ...
    @property
    def interfaces_by_site(self) -> list[bytes]:
        """Of each worker host, then of each server."""

    def record(self, folder: bytes, first_step: int, end_step: int, /) -> bytes:
        """End the last recording, and return the file of a new one. Step 0 means at once."""

    def announce_step(self) -> None:
        """Let the next sum begin a step. After the first call, the core stops inferring steps."""

    def stop_recording(self) -> None: ...
    def wait_recorded(self) -> None:
        """Wait until the recording has ended and is written."""

    def group(self, ranks: Sequence[int], /) -> Group: ...
    def claim(
        self, name: str, input: tuple[int, int], output: tuple[int, int], root: int | None, /
    ) -> Claims:
        """Claim the memory between each two addresses as `submit` would, or raise UsageError.

        Only a broadcast has a root.
        """

    def submit(
        self,
        group: Group,
        call: object,
        exchanges: Mapping[str, object],
        compression: object | None,
        blocks: bool,
        /,
    ) -> list[Pending]:
        """Submit one operation for each tensor, or none if one is refused.

        The core reads the attributes of the arguments by name, and raises TypeError for a value of
        the wrong type or range.

        Args:
            group: The ranks that take part.
            call: A `Call` of `_ops/operations.py`.
            exchanges: Each tensor's `Exchange`, of the same module, by the tensor's name.
            compression: A `CodecArguments` of `_ops/codecs.py`, if there is a codec.
            blocks: Whether the caller waits at once, and may then do the work itself.
        """

    def access(
        self, group: Group, how: Access, address: object, exchanges: Mapping[str, object], /
    ) -> list[Pending]:
        """Like `submit`, for an access to the slots at a `SlotAddress` of `_ops/slots.py`."""

    def next_completions(self) -> list[tuple[int, int]] | None:
        """Wait for followed operations to make progress. Return None once the job is over.

        Each pair is a callback id, and the index of a final piece of the output or -1 for the end.
        """

    @property
    def holders(self) -> Holders: ...
    def leave_tables(self) -> None:
        """Ask the ranks to move this process's rows elsewhere."""

class Scheduler:
    def __init__(
        self, *, job: JobConfig, address: ControlAddress, timeouts: Timeouts, problem: str
    ) -> None: ...
    def check(self) -> None:
        """Raises the failure with which it has ended, if it has."""

    @property
    def address(self) -> str: ...
    def end_job(self, cause: bytes, /) -> None:
        """Have every role that follows this scheduler fail soon."""

    def resign(self) -> None:
        """Stop soon, and leave the job to a successor, unless the job has ended."""

    def stop(self) -> None: ...
    def wait_ended(self) -> None: ...

# ps_core/telemetry/sample.h and records.h explain the fields of the classes below.
class Identity:
    """Which process a sample or a recording comes from."""

    @property
    def job(self) -> int: ...
    @property
    def generation(self) -> int: ...
    @property
    def is_server(self) -> bool: ...
    @property
    def rank(self) -> int: ...
    @property
    def site(self) -> int: ...
    @property
    def ranks(self) -> int: ...
    @property
    def hosts(self) -> int: ...
    @property
    def facts(self) -> str: ...

class Totals:
    """A rank's running totals."""

    @property
    def step(self) -> int: ...
    @property
    def operations(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def summed_bytes(self) -> int: ...
    @property
    def waiting(self) -> float: ...
    @property
    def for_others(self) -> float: ...
    @property
    def transferring(self) -> float: ...

class PendingOperation:
    """An operation that has not ended."""

    @property
    def submitted_at(self) -> float: ...
    @property
    def bytes(self) -> int: ...
    @property
    def matched(self) -> bool: ...
    @property
    def name(self) -> str: ...
    @property
    def ranks(self) -> tuple[int, ...]: ...

class SiteTraffic:
    """What a process has exchanged with one site."""

    @property
    def site(self) -> int: ...
    @property
    def sent(self) -> int: ...
    @property
    def received(self) -> int: ...
    @property
    def chunks(self) -> int: ...
    @property
    def queued_ns(self) -> int: ...

class ThreadUse:
    """The CPU time of one thread."""

    @property
    def id(self) -> int: ...
    @property
    def is_ours(self) -> bool: ...
    @property
    def running_ns(self) -> int: ...
    @property
    def queued_ns(self) -> int: ...

class TableUse:
    """What a process holds of one table."""

    @property
    def name(self) -> str: ...
    @property
    def rows(self) -> int: ...
    @property
    def bytes(self) -> int: ...

class Sample:
    """A snapshot of a process's counters. `sent` and `received` are sums over `traffic`."""

    @property
    def time(self) -> float: ...
    @property
    def totals(self) -> Totals: ...
    @property
    def last_submission(self) -> float: ...
    @property
    def pending_count(self) -> int: ...
    @property
    def pending(self) -> list[PendingOperation]: ...
    @property
    def traffic(self) -> list[SiteTraffic]: ...
    @property
    def sent(self) -> int: ...
    @property
    def received(self) -> int: ...
    @property
    def saved(self) -> int: ...
    @property
    def has_kernel_figures(self) -> bool: ...
    @property
    def threads(self) -> list[ThreadUse]: ...
    @property
    def cpus(self) -> list[int]: ...
    @property
    def sent_for_tables(self) -> int: ...
    @property
    def received_for_tables(self) -> int: ...
    @property
    def tables(self) -> list[TableUse]: ...
    @property
    def counters(self) -> list[int]: ...

class IdentityRecord:
    """The first record of a recording."""

    @property
    def began(self) -> float: ...
    @property
    def calendar(self) -> float: ...
    @property
    def identity(self) -> Identity: ...

class ClockRecord:
    """One reading of the scheduler's clock."""

    @property
    def asked_at(self) -> float: ...
    @property
    def scheduler_time(self) -> float: ...
    @property
    def answered_at(self) -> float: ...

class StepRecord:
    """The start of a training step."""

    @property
    def began(self) -> float: ...
    @property
    def totals(self) -> Totals: ...

class WaitRecord:
    """A period in which the rank was blocked on a result."""

    @property
    def began(self) -> float: ...
    @property
    def ended(self) -> float: ...

class OperationRecord:
    """An operation that has ended. `kind` is a name such as `allreduce`."""

    @property
    def began(self) -> float: ...
    @property
    def matched(self) -> float: ...
    @property
    def ended(self) -> float: ...
    @property
    def step(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def plan(self) -> int: ...
    @property
    def kind(self) -> str | None: ...
    @property
    def failed(self) -> bool: ...
    @property
    def name(self) -> str: ...

class ServiceRecord:
    """Consecutive chunks that an I/O thread has served."""

    @property
    def began(self) -> float: ...
    @property
    def ended(self) -> float: ...
    @property
    def work(self) -> float: ...
    @property
    def bytes(self) -> int: ...
    @property
    def plan(self) -> int: ...

class LostServerRecord:
    """The loss of a server."""

    @property
    def time(self) -> float: ...
    @property
    def name(self) -> str: ...

class Recording:
    """The records of one file. Each access to a list makes a new copy of it."""

    @property
    def opening(self) -> IdentityRecord: ...
    @property
    def clocks(self) -> list[ClockRecord]: ...
    @property
    def samples(self) -> list[Sample]: ...
    @property
    def steps(self) -> list[StepRecord]: ...
    @property
    def waits(self) -> list[WaitRecord]: ...
    @property
    def operations(self) -> list[OperationRecord]: ...
    @property
    def services(self) -> list[ServiceRecord]: ...
    @property
    def lost_servers(self) -> list[LostServerRecord]: ...
    @property
    def failure(self) -> str: ...

def read_recording(data: bytes, only_identity: bool) -> Recording | None:
    """Decode a file's bytes. Raises UsageError with a text that follows the file's name."""

class JobStage(enum.Enum):
    GATHERING = ...
    RUNNING = ...
    REGROUPING = ...
    ENDED = ...

class MemberState(enum.Enum):
    WAITING = ...
    RUNNING = ...
    FINISHED = ...
    AWAY = ...
    LOST = ...

class StatusAnswer:
    """What a rank or a server says about itself."""

    @property
    def identity(self) -> Identity: ...
    @property
    def sample(self) -> Sample: ...

class MemberReport:
    """A rank or a server, as its scheduler sees it."""

    @property
    def state(self) -> MemberState: ...
    @property
    def is_server(self) -> bool: ...
    @property
    def rank(self) -> int: ...
    @property
    def location(self) -> str: ...
    @property
    def silent_seconds(self) -> float: ...
    @property
    def answer(self) -> StatusAnswer | None: ...

class JobStatus:
    """A scheduler's answer, as in ps_core/control/status.h."""

    @property
    def stage(self) -> JobStage: ...
    @property
    def detail(self) -> str: ...
    @property
    def roles(self) -> list[MemberReport]: ...

def ask_status(scheduler: ControlAddress, timeout: float, /) -> JobStatus:
    """Ask a scheduler. Raises Error with a text that follows the scheduler's name."""

class ExitGuard:
    """Ends the process if a hold is left `grace_seconds` after the node has closed."""

    def __init__(self, node: Node, grace_seconds: float, /) -> None: ...
    def hold(self, key: int, /) -> None: ...
    def release(self, key: int, /) -> None: ...

def status_socket_prefix() -> str: ...
def report_early_failure(scheduler: ControlAddress, message: str, timeout: float, /) -> None: ...
def finish_at_exit(node: Node, /) -> bool:
    """After Python has ended: finish if the status is 0, else end the job. False: it cannot."""

def on_uncaught_exception(listener: Callable[[BaseException], None], /) -> None:
    """The listener gets each exception that leaves the script, before sys.excepthook does."""

def turn_success_into_failure() -> None:
    """Make the process exit with status 1 if it would exit with 0."""

WARNING_WITH_STACK: int

def set_log_sink(log: Callable[[int, str], None], /) -> None:
    """Have the thread "bps-log" call `log` with the level and the text of each line."""

def set_log_level(level: int, /) -> None:
    """Set the lowest `logging` level that the core writes to standard error without the sink."""

def close_log_sink() -> None:
    """Flush the log, for 3 s at most. From then on the core writes to standard error itself."""

# ps_core/tables/ explains the rest: spec.h, id_batch.h, messages.h, call.h and client.h.
SHARDS: int
MAX_ROW_BYTES: int
ROW_OVERHEAD: int

class Holders:
    """The threads that hold a process's rows. They start once the job has a table."""

    def __init__(
        self,
        *,
        van: str,
        timeout: float,
        devices: DeviceOptions,
        scheduler: ControlAddress,
        listen_addresses: list[str],
        memory_limit: int,
    ) -> None: ...
    def stop(self) -> None: ...

class DType(enum.Enum):
    """The types that can be summed. There is a member for each, with NumPy's name."""

    float32 = 2

class TableSpec:
    def __init__(
        self,
        *,
        key: int,
        name: str,
        width: int,
        dtype: DType,
        is_normal: bool,
        center: float,
        spread: float,
        seed: int,
        admit_after: int,
        expire_after: int,
        zero_id: int | None,
        ends_with_generation: bool,
    ) -> None: ...

class IdBatch:
    """The distinct ones among some ids, shard by shard."""

    def __init__(self, ids: NDArray[np.int64], /) -> None: ...
    def __len__(self) -> int: ...
    def merge(self, rows: NDArray[np.float32], /) -> NDArray[np.float32]:
        """Take one row for each given id, and return their sum for each distinct id."""

    @property
    def ids(self) -> NDArray[np.int64]: ...
    @property
    def positions(self) -> NDArray[np.int64]: ...
    @property
    def starts(self) -> NDArray[np.uint32]: ...

class Routes:
    def __init__(self, shards_by_holder: Mapping[int, Sequence[int]], /) -> None: ...

class HolderNews:
    is_server: bool
    process: str
    host: str
    name: bytes
    threads: int
    is_leaving: bool
    is_lost: bool

class TableRequest(enum.Enum):
    PULL = 3
    OFFER = 4
    ASSIGN = 5
    REMOVE = 6
    ADD = 7
    SEED = 8
    VOTE = 9
    MEASURE = 10
    COUNT = 11
    SCAN = 12
    LOAD = 13
    RESET = 14
    MARK = 15
    RELEASE = 16
    MERGE = 17
    REWIND = 18
    DROP = 19

class Refusal(enum.Enum):
    NONE = 0
    OTHER_SPEC = 1
    NO_ROOM = 2
    NO_MARK = 3

class TableCall:
    """A request to some holders. Read its fields only after `TableClient.wait`."""

    has_lost_a_holder: bool
    refusal: Refusal
    refuser: int
    answers: list[bytes]

class TableClient:
    def __init__(self, node: Node, stall_timeout: float, /) -> None:
        """Have the job's holders start, and wait for their list."""

    def start(
        self,
        spec: TableSpec,
        request: TableRequest,
        routes: Routes,
        step: int,
        detail: int,
        batch: IdBatch | None,
        input: NDArray[Any] | None,
        output: NDArray[Any] | None,
        body: bytes,
        is_late: bool,
        /,
    ) -> TableCall: ...
    def hurry(self) -> None: ...
    def wait(self, call: TableCall, /) -> None: ...
    def wait_idle(self) -> None: ...
    def news(self) -> list[HolderNews]: ...
    def rooms(self) -> list[int]: ...
    @property
    def news_count(self) -> int: ...
    @property
    def first_news_count(self) -> int: ...

def vote_body(voters: int, scale: float, batch: IdBatch | None, /, *rule: float) -> bytes: ...
def measure_body(order: float, offers: Sequence[int], scales: Sequence[float], /) -> bytes: ...
def scan_body(cursor: int, since: int, only_values: bool, /) -> bytes: ...
