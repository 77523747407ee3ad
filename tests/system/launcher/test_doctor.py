"""`bps doctor`, on one machine and on hosts with planted problems."""

import json
import os
import shutil
import sys

import formats
import pytest
from byteps_like._launcher.diagnostics import links
from jobs import BPS, ROOT, Process
from sshlab import SshLab

from byteps_like._config.typos import near_misses
from byteps_like._host.interfaces import Interface


def findings(doctor):
    status, result = doctor.wait(), json.loads(doctor.output)
    assert status == int(bool(result["findings"]))
    assert all(each["problem"] and each["fix"] for each in result["findings"])
    return {(each["kind"], each["culprit"]): each["fix"] for each in result["findings"]}


def here(*arguments, prefix=(), **variables):
    with Process([BPS, "doctor", "--json", *arguments], variables, prefix) as doctor:
        return findings(doctor)


def install(folder, name, version, *needs):
    """Only the metadata, which is all that the doctor reads."""
    record = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir()
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)]
    (record / "METADATA").write_text("\n".join(lines))


def test_a_healthy_machine():
    with Process([BPS, "doctor"]) as doctor:
        output = doctor.succeed()
    assert "tcp: ready, shm: ready, verbs: ready, fabric: ready" in output
    assert output.endswith("Nothing is wrong.\n")
    with Process([BPS, "doctor", "--json"]) as doctor:
        formats.check("doctor", json.loads(doctor.succeed()))


def test_threads_cores_and_variables():
    cpus = sorted(os.sched_getaffinity(0))
    found = here(
        "-np", 2, OMP_NUM_THREADS=len(cpus) + 1, NVIDIA_VISISBLE_DEVICES=0, BYTEPS_TIMEOUT="x"
    )
    assert found.keys() == {
        ("too-many-threads", "OMP_NUM_THREADS"),
        ("misspelt", "NVIDIA_VISISBLE_DEVICES"),
        ("bad-setting", "BYTEPS_TIMEOUT"),
    }
    held = here(prefix=["taskset", "-c", str(cpus[0])], DMLC_INTERFACE="ib9")
    few = {("few-cores", "affinity")} if cpus[1:] else set()
    assert held.keys() == {("bad-setting", "DMLC_INTERFACE"), *few}
    assert here(BYTEPS_VISIBLE_CPU_CORES=9999).keys() == {
        ("bad-setting", "BYTEPS_VISIBLE_CPU_CORES")
    }


def test_packages_that_do_not_go_together(tmp_path):
    install(tmp_path, "tensorflow", "2.20.0")
    install(tmp_path, "tensorflow-cpu", "2.21.0")
    install(tmp_path, "torch", "2.0.1+cpu")
    install(tmp_path, "numpy", "2.1.0")
    install(tmp_path, "keras", "3.0.0", "torch>9; extra == 'x'")
    assert here(PYTHONPATH=tmp_path) == {
        ("conflicting-packages", "tensorflow"): "Run `pip uninstall tensorflow tensorflow-cpu` "
        "until none is left, and install one of them again.",
        ("mismatched-packages", "torch"): "Run `pip install 'torch>=2.5'`.",
        ("mismatched-packages", "numpy"): "Run `pip install 'numpy<2'`.",
    }


def test_a_broken_build(tmp_path):
    package = tmp_path / "byteps_like"
    shutil.copytree(ROOT / "byteps_like", package, ignore=shutil.ignore_patterns("*.so"))
    shutil.copytree(ROOT / "launcher", package / "_launcher")
    for name in ("_core.so", "_van_fabric.so"):
        (package / name).write_text("not a library")
    found = here(PYTHONPATH=tmp_path, DMLC_ENABLE_RDMA="fabric", FI_PROVIDER="tcp")
    assert found.keys() == {("broken-build", "core"), ("missing-van", "fabric")}


def test_a_slow_link_a_slow_interface_and_other_versions(netlab, tmp_path):
    lab, hosts = netlab(3, 100), ["--json", "-H", "host0,host1", "--servers", "host2"]
    install(tmp_path, "torch", "2.5.0")
    with SshLab(lab) as cluster:
        doctor = cluster.bps("doctor", *hosts)
        assert findings(doctor) == {}
        (network,) = json.loads(doctor.output)["networks"]
        assert len(network["links"]) == 6
        assert 50 < max(link["bytes_per_second"] for link in network["links"]) * 8e-6 < 125
    lab.limit(2, 10)
    with SshLab(lab, variables={1: {"PYTHONPATH": tmp_path}}) as cluster:
        found = findings(cluster.bps("doctor", *hosts))
        assert found.keys() == {("slow-link", "host2"), ("different-versions", "host1")}
    lab.add_network(1, 1000)
    with SshLab(lab, hosts=[1]) as cluster:
        found = findings(cluster.bps("doctor", *hosts, DMLC_PS_ROOT_URI=lab.address(0), **JOB))
        assert found.keys() == {("slow-interface", "eth0"), ("unreachable", "host2")}
        assert found["slow-interface", "eth0"] == "Set DMLC_INTERFACE=eth1."


JOB = {"DMLC_NUM_WORKER": 2, "DMLC_PS_ROOT_PORT": 9000}


@pytest.mark.parametrize("count", [2, 3, 8, 9, 100])
def test_pairings_load_each_link_once(count):
    pairings = links.pairings(list(range(count)))
    assert len(pairings) == min(count - 1, 7)
    for pairs in pairings:
        assert all(sorted(ends) == list(range(count)) for ends in zip(*pairs, strict=True))
        assert all(source != target for source, target in pairs)


def test_a_card_far_below_its_speed_and_a_slow_path():
    def kinds(hosts, mbit, rate, slow=()):
        pairs = [pair for pairs in links.pairings(hosts) for pair in pairs]
        rates = {pair: rate / (10 if pair in slow else 1) / 8e-6 for pair in pairs}
        network = links.Links(dict.fromkeys(hosts, Interface("eth0", "", "", mbit)), rates)
        return [(each.kind, each.culprit) for each in network.findings()]

    assert kinds("ab", 200_000, 450) == [("slow-link", "a"), ("slow-link", "b")]
    assert kinds("ab", 200_000, 20_000) == []
    assert kinds("abcd", 0, 1000, [("a", "c")]) == [("slow-path", "a to c")]


def test_near_misses():
    meant = {
        "NVIDIA_VISISBLE_DEVICES": "NVIDIA_VISIBLE_DEVICES",
        "CUDA_VISIBLE_DEVICE": "CUDA_VISIBLE_DEVICES",
        "DMLC_NUM_WORKERS": "DMLC_NUM_WORKER",
        "DMLC_PS_ROOT_URL": "DMLC_PS_ROOT_URI",
        "BYTEPS_ENABLE_RDMA": "DMLC_ENABLE_RDMA",
        "dmlc_role": "DMLC_ROLE",
        "BYTPES_TIMEOUT": "BYTEPS_TIMEOUT",
        "OMP_NUM_THREAD": "OMP_NUM_THREADS",
    }
    sound = """BYTEPS_NCCL_GROUP_SIZE BYTEPS_SCHEDULING_CREDIT HIP_VISIBLE_DEVICES MASTER_HOST PATH
        OPENBLAS_NUM_THREADS GROUP_WORLD_SIZE ROLE_WORLD_SIZE DMLC_LOG_STACK_TRACE_DEPTH world_size
        SLURM_LOCALID NCCL_DEBUG DMLC_ROLE BYTEPS_SCHEDULER_SERVICE_HOST BYTEPS_BASE_PATH
        DMLC_WORKER_CORES JAX_CUDA_VISIBLE_DEVICES MUSA_VISIBLE_DEVICES GLOBAL_WORLD_SIZE"""
    assert near_misses([*meant, *sound.split()]) == meant


@pytest.mark.parametrize("launcher", [[BPS, "run", "-np", 2], []])
def test_a_job_says_did_you_mean_once(launcher):
    command = [*launcher, sys.executable, "-c", "import byteps_like.numpy as b; b.init()"]
    with Process(command, {"NVIDIA_VISISBLE_DEVICES": "0,1"}) as job:
        assert job.succeed().count("Did you mean NVIDIA_VISIBLE_DEVICES?") == 1
