"""`bps doctor` compares the limit on locked memory with what the host's own roles register."""

import math

import pytest
from byteps_like._launcher.diagnostics import host
from byteps_like._launcher.diagnostics.rdma_devices import Port

from byteps_like._host.processors import Core, Processors


@pytest.mark.parametrize(("ranks", "registered"), [(0, 2048), (1, 1024), (8, 256)])
def test_the_need_follows_the_io_threads_of_the_role(monkeypatch, ranks, registered):
    cores = tuple(Core(0, (cpu,)) for cpu in range(64))
    port = Port("mlx5_0:1", "ACTIVE", "InfiniBand", "100 Gbit/s", 4096, "")
    monkeypatch.setattr(
        host, "read_processors", lambda: Processors(cores, frozenset(range(64)), math.inf)
    )
    monkeypatch.setattr(host, "read_ports", lambda: [port])
    monkeypatch.setattr(host, "_van_state", lambda van: "ready")

    def problems(lockable):
        monkeypatch.setattr(host, "_lockable_mib", lambda: lockable)
        findings = host.examine({"DMLC_ENABLE_RDMA": "1"}, ranks)["findings"]
        return [each["problem"] for each in findings if each["kind"] == "locked-memory"]

    assert problems(registered) == []
    (problem,) = problems(registered - 1)
    assert problem.endswith(f"registers up to {registered}.")
