import enum
from collections.abc import Sequence

class Kind(enum.Enum):
    ALLREDUCE = 0
    REDUCESCATTER = 1
    ROWS = 2
    BROADCAST = 3
    ALLGATHER = 4
    ALLTOALL = 5
    JOIN = 6
    PUT = 7
    GET = 8

class Op(enum.Enum):
    SUM = 0
    AVERAGE = 1
    MIN = 2
    MAX = 3
    PRODUCT = 4

class Level(enum.Enum):
    INFO = 0
    WARNING = 1
    SILENT = 2

class Method(enum.Enum):
    NONE = 0
    ONEBIT = 1
    TOPK = 2
    RANDOMK = 3
    DITHERING = 4

class Access(enum.Enum):
    READ = 3
    WRITE = 4
    SEED = 5
    ADD = 6
    DROP = 7

class Field(enum.Enum):
    WEIGHTS = 0
    ERROR = 1
    MOMENTUM = 2
    PROGRESS = 3

class Coding:
    def __init__(
        self,
        method: Method,
        k: float,
        scaling: bool,
        natural: bool,
        l2: bool,
        seed: int,
        feedback: bool,
        momentum: float,
        threshold: float,
        partition_bytes: int,
        least_bytes: int,
        serial: int,
        /,
    ) -> None: ...
    @property
    def problem(self) -> str:
        """Empty if it makes sense."""

class Terms:
    def __init__(
        self, workers: int, servers: int, van: str, shared_memory: bool, min_ranks: int, /
    ) -> None: ...

class Timeouts:
    def __init__(
        self,
        peer: float,
        start: float,
        stall_warning: float,
        stall: float,
        starts_with_a_rank: bool,
        /,
    ) -> None: ...

class DeviceOptions:
    def __init__(
        self, devices: str, gid_index: int, traffic_class: int, memory_bytes: int, /
    ) -> None: ...

class ControlAddress:
    def __init__(self, van: str, address: str, key: bytes, /) -> None: ...

class Member:
    def __init__(
        self,
        is_server: bool,
        worker_id: int,
        rank: int,
        local_rank: int,
        local_size: int,
        launch: str,
        machine: str,
        place: str,
        process: str,
        interface: bytes,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def local_size(self) -> int: ...
    @property
    def is_latecomer(self) -> bool: ...

class Application:
    def __init__(
        self, terms: Terms, member: Member, timeout: float, problem: str, resumes: bool, /
    ) -> None: ...

class Group: ...

class ResultMemory:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Pending:
    def poll(self) -> bool: ...
    def wait(self) -> None:
        """Only this raises the operation's error."""

    def wait_for(self, seconds: float, /) -> bool: ...
    def wait_unless_crossed(self) -> bool:
        """False if a rank that has not submitted it waits for something else, or has finished."""

    def withdraw(self) -> bool:
        """Wait for its end, which needs no other rank's call. False if it was matched first."""

    def supply(self, bytes: int, /) -> None:
        """So much of an input that comes in pieces is there now."""

    def be_patient(self) -> None:
        """It counts as stalled only once somebody waits for it."""

    def await_elsewhere(self) -> None:
        """Somebody needs it, though no thread waits for it here. A patient one stays so."""

    def follow(self, ticket: int, /) -> None: ...
    def take_memory(self) -> ResultMemory | None:
        """The result, unless it fitted the output that was given."""

    def take_rows(self) -> tuple[ResultMemory, ResultMemory]:
        """The ids of the merged rows in rising order, and their values."""

    @property
    def elements(self) -> tuple[int, int] | None:
        """Of the tensor and of each partition, if it is compressed."""

    @property
    def result_bytes(self) -> int: ...
    @property
    def received(self) -> list[int]:
        """The rows of a result that has another shape than the input, by their source."""

class Node:
    def __init__(
        self,
        application: Application,
        timeouts: Timeouts,
        scheduler: ControlAddress,
        scheduler_name: str,
        lane_addresses: list[str],
        launcher_pipe: str,
        devices: DeviceOptions,
        facts: str,
        counter_files: list[bytes],
        /,
    ) -> None: ...
    def wait_started(self) -> None:
        """This and the next two also return at any later stage, and raise the job's failure."""

    def wait_for_recess(self) -> None: ...
    def wait_ended(self) -> None: ...
    def finish(self) -> None: ...
    def suspend(self) -> None: ...
    @property
    def in_recess(self) -> bool:
        """Its generation is over, but the job goes on. It must live until the next has begun."""

    @property
    def cause_of_recess(self) -> bytes: ...
    @property
    def has_newcomers(self) -> bool: ...
    def abandon(self, what_happened: str, /) -> None: ...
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
    def generation(self) -> int: ...
    @property
    def interfaces_by_site(self) -> list[bytes]:
        """Of each worker host, then of each server."""

    def record(self, folder: bytes, first_step: int, end_step: int, /) -> bytes:
        """End the last recording, and return the file of a new one. Step 0 means at once."""

    def announce_step(self) -> None:
        """The next sum begins a step. From now on, no other does."""

    def stop_recording(self) -> None: ...
    def wait_recorded(self) -> None:
        """Until the recording has ended and is written."""

    def group(self, ranks: Sequence[int], /) -> Group: ...
    def submit(
        self,
        group: Group,
        kind: Kind,
        op: Op,
        root: int,
        priority: int,
        prescale: float,
        postscale: float,
        splits: Sequence[int],
        table_rows: int,
        losses: tuple[Coding | None, int, float, float] | None,
        operands: Sequence[tuple[str, object, object | None, int, int]],
        /,
    ) -> list[Pending]:
        """All or none. An operand is a name, input, output, type code and size of a piece.

        Tensors are DLPack capsules, or buffers with DLPack's type code. Pieces of 0 bytes mean
        that the input is all there. For rows, the output's place holds their ids. The losses are a
        compressor, the type code of the 16-bit floats on the wire or 0, the learning rate
        and the loss scale.
        """

    def access(
        self,
        group: Group,
        how: Access,
        field: Field,
        on_host: bool,
        serial: int,
        partition_bytes: int,
        operands: Sequence[tuple[str, object, None, int, int]],
        /,
    ) -> list[Pending]:
        """To what a host or the servers keep under these names. It waits for no other rank."""

    def next_notices(self) -> list[tuple[int, int]] | None:
        """Wait for tickets, each with a piece that is final or -1 for the end. None: job over."""

    def request(self, kind: Kind, server: int, key: int, value: object, /) -> Pending:
        """Put a buffer's bytes on a server, or get them back."""

class Scheduler:
    def __init__(
        self, terms: Terms, address: ControlAddress, timeouts: Timeouts, problem: str, /
    ) -> None: ...
    @property
    def address(self) -> str: ...
    def wait_ended(self) -> None: ...

def ask_status(
    scheduler: ControlAddress, patience: float, /
) -> tuple[int, bytes, list[tuple[int, bool, int, bytes, float, bytes]]]:
    """The job's stage, a detail, and its roles, as in ps_core/control/status.h."""

def status_socket_prefix() -> str: ...
def report_early_failure(scheduler: ControlAddress, message: str, patience: float, /) -> None: ...
def leave_as_the_status_says(node: Node, /) -> bool:
    """After Python has ended: finish if the status is 0, else end the job. False: it cannot."""

def set_log_level(level: Level, /) -> None: ...
def turn_success_into_failure() -> None:
    """Make the process exit with status 1 if it would exit with 0."""
