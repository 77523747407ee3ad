"""The metrics that `bps run` and `bps status` serve to Prometheus."""

import socket
import sys
import urllib.request
from contextlib import suppress

import jobs
import psutil
import pytest
from jobs import BPS, Process, Program
from planted import bps_json, train_with, training
from prometheus_client.parser import text_string_to_metric_families


@pytest.fixture
def port():
    """A port that is kept from other tests, and that a server can still listen on."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


def scrape(port):
    """Returns each sample's value, by its name and the values of its labels."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as page:
        families = text_string_to_metric_families(page.read().decode())
        samples = [sample for family in families for sample in family.samples]
        return {(one.name, *one.labels.values()): one.value for one in samples}
    return {}


def scrape_until(port, condition):
    found = {}
    jobs.wait_until(lambda: found.update(scrape(port)) or condition(found), 200)
    return found


def test_bps_run_serves_on_the_loopback_and_bps_status_takes_its_pid(port, tmp_path):
    program = Program(train_with, tmp_path / "stop", {"compute": (0.01, 0.2)})
    with Process([BPS, "run", "-np", 2, "--metrics", port, *program.command]) as job:
        job.wait_for_output("under way")
        found = scrape_until(port, lambda found: ("byteps_finding", "rank 1", "slow-rank") in found)
        assert found["byteps_up",] == 1
        assert found["byteps_step_seconds", "rank 0"] > 0.1
        assert found["byteps_waiting_ratio", "rank 0"] > found["byteps_waiting_ratio", "rank 1"]
        steps = found["byteps_steps_total", "rank 0"]
        assert found["byteps_tensor_bytes_total", "rank 0"] >= (steps - 1) * (1 << 16) > 0
        sockets = psutil.Process(job.popen.pid).net_connections()
        assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}
        assert (
            len(bps_json("status", job.popen.pid, "--interval", 0.1, "--timeout", 60)["roles"]) == 2
        )

        with Process([BPS, "run", "-np", 1, "--metrics", port, sys.executable, "-V"]) as second:
            jobs.all_fail_with([second], f"127.0.0.1:{port}: Address already in use", "--metrics")
            assert "Python" not in second.output
        (tmp_path / "stop").touch()
        job.succeed()


def test_bps_status_serves_any_job_with_its_servers_shares(port, tmp_path):
    with training(None, tmp_path, [1, 1], 2, size=1 << 22) as job:
        command = [BPS, "status", "--metrics", port, "--timeout", 60]
        with Process(command, job.variables):

            def shares(found):
                return [found.get(("byteps_server_share_ratio", f"server {i}"), 0) for i in (0, 1)]

            found = scrape_until(port, lambda found: min(shares(found)) > 0.1)
            assert found["byteps_received_bytes_total", "server 0"] > 0
            (tmp_path / "stop").touch()
            job.succeed()
            scrape_until(port, lambda found: found["byteps_up",] == 0)
