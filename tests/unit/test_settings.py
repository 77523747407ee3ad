import re

import pytest
from jobs import ROOT

from byteps_like import ConfigError
from byteps_like._config.settings import ALIASES, UNSUPPORTED, VARIABLES, read_settings
from byteps_like._config.typos import IGNORED

JOB = {"DMLC_NUM_WORKER": "2", "DMLC_PS_ROOT_URI": "head", "DMLC_PS_ROOT_PORT": "9000"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DMLC_NUM_WORKER", ""),
        ("DMLC_NUM_WORKER", "0"),
        ("DMLC_NUM_WORKER", "two"),
        ("DMLC_NUM_WORKER", "2.0"),
        ("DMLC_NUM_SERVER", "-1"),
        ("DMLC_PS_ROOT_URI", " "),
        ("DMLC_PS_ROOT_URI", "head:9000"),
        ("DMLC_PS_ROOT_URI", "10.0.0.1:9000"),
        ("DMLC_PS_ROOT_URI", "tcp://head"),
        ("DMLC_PS_ROOT_PORT", ""),
        ("DMLC_PS_ROOT_PORT", "65536"),
        ("DMLC_ROLE", "master"),
        ("DMLC_ROLE", "server"),
        ("DMLC_WORKER_ID", "2"),
        ("BYTEPS_RDMA_DEVICES", "mlx5_0;mlx5_1"),
        ("BYTEPS_RDMA_DEVICES", ","),
        ("BYTEPS_RDMA_GID_INDEX", "-1"),
        ("BYTEPS_RDMA_MEMORY_MB", "1"),
        ("BYTEPS_LOCAL_RANK", "0"),
        ("BYTEPS_LOCAL_SIZE", "0"),
        ("BYTEPS_TIMEOUT", "nan"),
        ("BYTEPS_TIMEOUT", "5s"),
        ("BYTEPS_LOG_LEVEL", "loud"),
        ("BYTEPS_ENABLE_ASYNC", "maybe"),
        ("BYTEPS_MIN_RANKS", "0"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(ConfigError, match="BYTEPS_LOCAL_SIZE" if "LOCAL" in name else name):
        read_settings(JOB | {name: value})


@pytest.mark.parametrize("value", ["yes", "ucx"])
def test_a_job_of_one_worker_also_refuses_an_unknown_van(value):
    with pytest.raises(ConfigError, match=f"DMLC_ENABLE_RDMA is '{value}'"):
        read_settings({"DMLC_ENABLE_RDMA": value})


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"BYTEPS_DDP": "1"}, {"BYTEPS_MIN_RANKS": "2"}),
        ({"BYTEPS_ENCRYPT": "1"}, {"DMLC_ENABLE_RDMA": "1"}),
    ],
)
def test_features_that_cannot_work_together_are_refused_by_name(one, other):
    assert read_settings(JOB | one) != read_settings(JOB | other)
    with pytest.raises(ConfigError, match=".*".join([*one, *other])):
        read_settings(JOB | one | other)


def test_values_as_people_write_them():
    given = {"DMLC_ROLE": "Server\r", "DMLC_NUM_SERVER": " 3 ", "DMLC_PS_ROOT_URI": "[fd00::1]"}
    given |= {"BYTEPS_LOG_LEVEL": "INFO", "BYTEPS_TIMEOUT": "2.5", "DMLC_ENABLE_RDMA": "zmq"}
    settings = read_settings(JOB | given | {"BYTEPS_ENABLE_ASYNC": "0", "DMLC_WORKER_ID": "7"})
    assert (settings.role, settings.servers, settings.scheduler_host) == ("server", 3, "fd00::1")
    assert (settings.log_level, settings.timeout, settings.van) == ("INFO", 2.5, "tcp")


def test_the_traced_steps():
    settings = read_settings(JOB | {"BYTEPS_TRACE_ON": "1"})
    assert (settings.trace_dir, settings.trace_start, settings.trace_end) == ("trace", 10, 20)
    with pytest.raises(ConfigError, match="BYTEPS_TRACE_START_STEP"):
        read_settings(JOB | {"BYTEPS_TRACE_ON": "1", "BYTEPS_TRACE_START_STEP": "20"})


def manual():
    working, _, idle = (ROOT / "docs/reference/variables.md").read_text().partition("## No effect")
    return (set(re.findall(r"`([A-Z]+_[A-Z_]+)\b", part)) for part in (working, idle))


def test_the_manual_lists_exactly_the_variables_that_are_read():
    working, _ = manual()
    read = {
        name for name in [*VARIABLES.values(), *UNSUPPORTED, *ALIASES] if not name.startswith("_")
    }
    assert {name for name in working if name.startswith(("DMLC_", "BYTEPS_", "HOROVOD_"))} == read


def test_variables_with_no_effect_are_accepted_whatever_they_hold():
    _, idle = manual()
    assert {name.rstrip("*") for name in IGNORED} <= idle
    assert read_settings(JOB | dict.fromkeys(idle, "anything")) == read_settings(JOB)


def test_horovods_variables_count_where_ours_are_not_set():
    theirs = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "7", "HOROVOD_LOG_LEVEL": "error"}
    settings = read_settings(theirs | {"BYTEPS_LOG_LEVEL": "info"})
    assert (settings.stall_warning, settings.log_level) == (7, "INFO")
    settings = read_settings(theirs | {"HOROVOD_STALL_CHECK_DISABLE": "1"})
    assert (settings.stall_warning, settings.stall_timeout, settings.log_level) == (0, 0, "SILENT")


def test_ucx_is_refused_and_the_other_names_of_tcp_are_not():
    with pytest.raises(ConfigError, match="no UCX van"):
        read_settings({"DMLC_ENABLE_UCX": "1"})
    assert read_settings({"DMLC_ENABLE_UCX": "0", "DMLC_ENABLE_RDMA": "multivan"}).van == "tcp"
    assert read_settings({"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "9"}).stall_timeout == 9
