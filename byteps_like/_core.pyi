import enum

class Kind(enum.Enum):
    SUM = 0
    AVERAGE = 1
    BROADCAST = 2
    PUT = 3
    GET = 4

class Level(enum.Enum):
    INFO = 0
    WARNING = 1
    SILENT = 2

class Terms:
    def __init__(self, workers: int, servers: int, van: str, shared_memory: bool, /) -> None: ...

class Timeouts:
    def __init__(
        self, peer: float, start: float, stall_warning: float, stall: float, /
    ) -> None: ...

class DeviceOptions:
    def __init__(
        self, devices: str, gid_index: int, traffic_class: int, memory_bytes: int, /
    ) -> None: ...

class ControlAddress:
    def __init__(self, van: str, address: str, /) -> None: ...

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
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def local_size(self) -> int: ...

class Pending:
    def poll(self) -> bool: ...
    def wait(self) -> None: ...

class Node:
    def __init__(
        self,
        terms: Terms,
        member: Member,
        timeouts: Timeouts,
        scheduler: ControlAddress,
        scheduler_name: str,
        lane_addresses: list[str],
        launcher_pipe: str,
        devices: DeviceOptions,
        problem: str,
        /,
    ) -> None: ...
    def wait_started(self) -> None: ...
    def wait_ended(self) -> None: ...
    def finish(self) -> None: ...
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

    def submit(
        self,
        kind: Kind,
        name: str,
        input: object,
        output: object | None,
        type_code: int,
        priority: int,
        root: int,
        /,
    ) -> Pending:
        """Tensors are DLPack capsules, or buffers with DLPack's `type_code`."""

    def request(self, kind: Kind, server: int, key: int, value: object, /) -> Pending:
        """Put a buffer's bytes on a server, or get them back."""

class Scheduler:
    def __init__(
        self, terms: Terms, address: ControlAddress, timeouts: Timeouts, problem: str, /
    ) -> None: ...
    def wait_ended(self) -> None: ...

def report_early_failure(scheduler: ControlAddress, message: str, patience: float, /) -> None: ...
def set_log_level(level: Level, /) -> None: ...
def turn_success_into_failure() -> None:
    """Make the process exit with status 1 if it would exit with 0."""
