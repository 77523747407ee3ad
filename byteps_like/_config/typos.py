"""Finds misspelt variables: those whose names are nearly known ones, and so have no effect."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Mapping

from .._errors import ConfigError
from .._log import logger
from .settings import ALIASES, UNSUPPORTED, VARIABLES

# BytePS's and Horovod's variables that are accepted, with no effect. A star stands for any end.
IGNORED = """
    BYTEPS_ADDRESS_POOL_SIZE BYTEPS_BUILT_IN_HASH_COEF BYTEPS_DEBUG_SAMPLE_TENSOR BYTEPS_ENABLE_GDB
    BYTEPS_ENABLE_MIXED_MODE BYTEPS_IPC_* BYTEPS_KEY_HASH_FN BYTEPS_LOG_HIDE_TIME
    BYTEPS_MIXED_MODE_BOUND BYTEPS_NCCL_* BYTEPS_OMP_THREAD_PER_GPU BYTEPS_ORDERED_HOSTS
    BYTEPS_PCIE_SWITCH_SIZE BYTEPS_PRINT_RDMA_LOG BYTEPS_RDMA_MAX_CONCURR_WR BYTEPS_RDMA_RX_DEPTH
    BYTEPS_RDMA_START_DEPTH BYTEPS_REDUCE_ROOTS BYTEPS_SCHEDULING_CREDIT BYTEPS_SERVER_DEBUG
    BYTEPS_SERVER_DEBUG_KEY BYTEPS_SERVER_ENABLE_SCHEDULE BYTEPS_SERVER_ENGINE_BLOCKING
    BYTEPS_SOCKET_PATH BYTEPS_TELEMETRY_ON BYTEPS_THREADPOOL_SIZE BYTEPS_UCX_* BYTEPS_ZMQ_*
    DMLC_GROUP_SIZE DMLC_LOCAL DMLC_LOCKLESS_QUEUE DMLC_NUM_CPU_DEV DMLC_NUM_GPU_DEV DMLC_NUM_PORTS
    DMLC_POLLING_IN_NANOSECOND DMLC_RANK DMLC_SERVER_ID DMLC_TASK_ID ENABLE_RECV_BUFFER
    HOROVOD_CYCLE_TIME HOROVOD_FUSION_THRESHOLD PS_DROP_MSG PS_HEARTBEAT_INTERVAL
    PS_HEARTBEAT_TIMEOUT PS_KEY_LOG PS_RESEND PS_RESEND_TIMEOUT PS_VERBOSE
""".split()  # noqa: SIM905
# What launchers set, and what other libraries read.
_OTHERS = """
    BENCHMARK_NTHREAD CUDA_VISIBLE_DEVICES FI_PROVIDER HOROVOD_LOCAL_RANK HOROVOD_LOCAL_SIZE
    HOROVOD_RANK HOROVOD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE LOG_DURATION MASTER_ADDR MASTER_PORT
    MKL_NUM_THREADS NUM_KEY_PER_SERVER NVIDIA_VISIBLE_DEVICES OMP_NUM_THREADS TF_NUM_INTEROP_THREADS
    TF_NUM_INTRAOP_THREADS TOTAL_DURATION WORLD_SIZE
""".split()  # noqa: SIM905
# Without one of these a job would run, but give other results or take another secret.
_DECISIVE = """
    BYTEPS_ASYNC_STALENESS BYTEPS_ENABLE_ASYNC BYTEPS_JOB_TOKEN BYTEPS_LOCAL_SIZE
    BYTEPS_MIN_COMPRESS_BYTES BYTEPS_PARTITION_BYTES
""".split()  # noqa: SIM905
_OWN_PREFIXES = ("BYTEPS_", "DMLC_")
_TOLD = "_BYTEPS_MISSPELT"  # From a launcher to its ranks, so that each name is told of once.


def _distance(name: str, meant: str) -> int:
    """Count the letters that one name has and the other lacks. A wrong letter counts twice."""
    common = sum(
        run.size for run in difflib.SequenceMatcher(None, name, meant).get_matching_blocks()
    )
    return len(name) + len(meant) - 2 * common


def _closest(name: str, candidates: Iterable[str], limit: int) -> list[str]:
    """Return the most similar candidate in a list, or an empty list if it is beyond `limit`."""
    # Every process does this for every variable, so two quick bounds come before difflib.
    letters = set(name)
    possible = [
        each
        for each in candidates
        if abs(len(each) - len(name)) <= limit and len(letters.symmetric_difference(each)) <= limit
    ]
    close = difflib.get_close_matches(name, possible, 1, 0.8)
    return [each for each in close if _distance(name, each) <= limit]


def near_misses(names: Iterable[str]) -> dict[str, str]:
    """Return, for each name that looks misspelt, the name that is likely meant."""
    known = {*VARIABLES.values(), *ALIASES, *UNSUPPORTED, *IGNORED, *_OTHERS}
    families = ("_", *(name[:-1] for name in known if name.endswith("*")))
    candidates = sorted(name for name in known if not name.startswith("_"))
    found = {}
    for name in names:
        if name in known or name.startswith(families):
            continue
        upper = name.upper()
        swaps = (prefix + upper.partition("_")[2] for prefix in _OWN_PREFIXES)
        is_own = upper.startswith(_OWN_PREFIXES)
        meant = [swap for swap in swaps if swap in known and is_own]
        if is_own or len(name) > len("WORLD_SIZE"):  # Scripts have their own `world_size`.
            meant += _closest(upper, candidates, limit=3 if is_own else 2)
        if meant:
            found[name] = meant[0]
    return found


@functools.cache
def _warn_once(text: str) -> None:
    logger.warning(text)


def warn_of_near_misses(environ: Mapping[str, str]) -> dict[str, str]:
    """Log each misspelt variable that no launcher has told of yet.

    Returns:
        A variable for a launcher to give to its ranks, so that they do not repeat the warnings.

    Raises:
        ConfigError: The variable that is meant would change the job's results.
    """
    told = environ.get(_TOLD, "").split()
    for name, meant in near_misses(name for name in environ if name not in told).items():
        text = f"{name} is set, but has no effect. Did you mean {meant}?"
        if meant in _DECISIVE and environ[name].strip() and meant not in environ:
            raise ConfigError(f"{text} Rename it, or unset it.")
        _warn_once(text)
        told.append(name)
    return {_TOLD: " ".join(told)} if told else {}
