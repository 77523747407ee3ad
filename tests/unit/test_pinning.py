import math

import pytest

from byteps_like import ConfigError
from byteps_like._config.cpu_lists import cpus_text
from byteps_like._config.settings import read_settings
from byteps_like._host.pinning import share_out
from byteps_like._host.processors import Core, Processors, read_processors

# Two sockets of 12 cores. CPU n + 24 is the hyperthread of CPU n.
CORES = tuple(Core(cpu // 12, (cpu, cpu + 24)) for cpu in range(24))


def shares(count, cores=CORES, quota=math.inf, **environ):
    processors = Processors(cores, frozenset(range(48)), quota)
    found = share_out(processors, count, read_settings(environ), environ)
    return [(cpus and cpus_text(cpus), own.get("OMP_NUM_THREADS")) for cpus, own in found]


def test_ranks_get_whole_cores_of_one_node():
    assert shares(1) == [(None, None)]
    assert shares(2) == [("0-11,24-35", "12"), ("12-23,36-47", "12")]
    assert [cpus.partition(",")[0] for cpus, _ in shares(7)] == [
        *("0-2", "3-5", "6-8", "9-11"),
        *("12-15", "16-19", "20-23"),
    ]
    assert shares(30) == [("0-11,24-35", "1")] * 15 + [("12-23,36-47", "1")] * 15


def test_a_rank_spans_nodes_rather_than_starve():
    assert shares(1, CORES[10:]) == [(None, None)]
    assert shares(3) == [("0-7,24-31", "8"), ("8-15,32-39", "8"), ("16-23,40-47", "8")]
    assert shares(2, CORES[8:20]) == [("8-13,32-37", "6"), ("14-19,38-43", "6")]


def test_a_cgroups_quota_limits_the_threads_but_not_the_places():
    assert shares(2, quota=6.5) == [("0-11,24-35", "3"), ("12-23,36-47", "3")]
    assert shares(1, quota=4) == [(None, "4")]


def test_the_users_settings_win():
    assert shares(2, OMP_NUM_THREADS="5") == [("0-11,24-35", None), ("12-23,36-47", None)]
    assert shares(2, OMP_NUM_THREADS="40") == [(None, None)] * 2
    assert shares(2, GOMP_CPU_AFFINITY="0-3") == [(None, "12")] * 2
    assert shares(2, BYTEPS_NUMA_ON="0") == [(None, "12")] * 2


def test_bytepss_variables():
    plain = {"BYTEPS_MULTITHREADED_CPU": "0"}
    assert shares(2, **plain) == [("0-11", "12"), ("12-23", "12")]
    assert shares(2, BYTEPS_CPU_BLACKLIST="0,24,23-23,47", **plain) == [
        ("1-11", "11"),
        ("12-22", "11"),
    ]
    assert shares(2, BYTEPS_VISIBLE_CPU_CORES="1,4-5:20-25") == [("1,4-5", "3"), ("20-25", "6")]
    quotas = {"BYTEPS_NUMA_DEFAULT_QUOTA": "5", "BYTEPS_NUMA_ROOT_QUOTA": "8", **plain}
    assert shares(3, **quotas) == [("0-4", "5"), ("5-9", "5"), ("12-19", "8")]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("BYTEPS_VISIBLE_CPU_CORES", "0-3"),
        ("BYTEPS_VISIBLE_CPU_CORES", "0:99"),
        ("BYTEPS_VISIBLE_CPU_CORES", "0::1"),
        ("BYTEPS_CPU_BLACKLIST", "0-47"),
        ("BYTEPS_CPU_BLACKLIST", "5-3"),
        ("BYTEPS_NUMA_DEFAULT_QUOTA", "13"),
        ("BYTEPS_NUMA_ROOT_QUOTA", "24"),
    ],
)
def test_bad_values_are_named(name, value):
    with pytest.raises(ConfigError, match=name):
        shares(2, **{name: value})


@pytest.mark.parametrize(
    "cgroups",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/job/cpuset.cpus.effective": "0-5",
        },
        {
            "proc/self/cgroup": "3:cpuset:/docker/1\n2:cpu,cpuacct:/docker/1",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "125000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "50000",
            "sys/fs/cgroup/cpuset/cpuset.effective_cpus": "0-5",
        },
    ],
)
def test_reading_the_processors(tmp_path, cgroups):
    system = {"cpu/online": "0-7", "node/node0/cpulist": "1,3,5,7", "node/node1/cpulist": "0,2,4,6"}
    system |= {
        f"cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
    }
    files = cgroups | {f"sys/devices/system/{name}": text for name, text in system.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    cores = Core(0, (1,)), Core(1, (0, 4)), Core(1, (2,))
    assert read_processors(tmp_path, {0, 1, 2, 4}) == Processors(cores, set(range(6)), 2.5)
