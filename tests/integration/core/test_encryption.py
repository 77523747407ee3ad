"""What somebody on the network can read of a job, and what becomes of bytes that they change."""

import socket
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import faults
import jobs
import numpy as np
import pytest
from faults import Training
from jobs import INIT, Job, Process, Program, all_fail_with, wait_until

import byteps_like.numpy as bps
from byteps_like._roles.start import job_key

CAPTURE = [sys.executable, Path(jobs.__file__).with_name("capture.py")]
TENSOR, ROW, OBJECT = b"a secret tensor.", b"a secret row....", b"a secret object."
NAME = "a secret name"


def exchange_secrets():
    """Only rank 0's values are not zero, so the sums have the same bytes."""
    own = np.frombuffer(TENSOR * 20_000, np.int32) * (bps.rank() == 0)
    assert bps.allreduce(own, op=bps.Sum, name=NAME).tobytes().startswith(TENSOR)
    assert bps.broadcast_object(OBJECT) == OBJECT
    table = bps.Table("table", 4, "sum")
    table.assign([bps.rank()], [np.frombuffer(ROW, np.float32)])
    assert table.pull([bps.rank()]).tobytes() == ROW


@pytest.mark.parametrize("encrypts", [True, False])
def test_what_a_capture_of_every_link_shows(netlab, tmp_path, encrypts):
    lab, program = netlab(3), Program(exchange_secrets)
    files = [tmp_path / f"host{host}" for host in range(3)]
    with ExitStack() as stack:
        for host, file in enumerate(files):
            tap = stack.enter_context(Process([*CAPTURE, file], prefix=lab.prefix(host)))
            tap.wait_for_output("capturing")
        variables = {"BYTEPS_LOSSLESS": "off", "BYTEPS_ENCRYPT": None if encrypts else 0}
        job = stack.enter_context(Job(2, 1, lab, **variables))
        job.start_all(program.command).succeed()
        assert job.count(", encrypted." if encrypts else ", not encrypted.") == 1
        wait_until(lambda: sum(file.stat().st_size for file in files) > 4 * len(TENSOR) * 20_000)
    heard = b"".join(file.read_bytes() for file in files)
    for secret in (TENSOR, ROW, OBJECT, NAME.encode(), b"host1, 198.18.0.2"):
        assert (secret in heard) != encrypts, secret
    assert jobs.TOKEN.encode() not in heard and job_key(jobs.TOKEN)[:8] not in heard


class Meddler(ExitStack):
    """Passes connections on to a port of the loopback, and changes the bytes at `places`."""

    def __init__(self, port):
        super().__init__()
        self.target, self.places = port, []
        self.listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while self.listener.fileno() >= 0:
            with suppress(OSError), ExitStack() as failed:
                near = failed.enter_context(self.listener.accept()[0])
                far = socket.create_connection(("127.0.0.1", self.target))
                failed.pop_all()
                for way in ((near, far), (far, near)):
                    threading.Thread(target=self._pass_on, args=way, daemon=True).start()

    def _pass_on(self, source, sink):
        with suppress(OSError), source:
            try:
                while data := bytearray(source.recv(1 << 16)):
                    with suppress(IndexError):
                        data[self.places.pop()] ^= 0x10
                    sink.sendall(data)
            finally:
                sink.shutdown(socket.SHUT_RDWR)


class ThroughMeddler(Training):
    def start(self, role, *arguments, **options):
        if role == "worker":
            options["DMLC_PS_ROOT_PORT"] = self.meddler.port
        return super().start(role, *arguments, **options)


def test_a_changed_byte_closes_the_link_which_then_heals():
    with ThroughMeddler(2, BYTEPS_LOG_LEVEL="info") as job:
        job.meddler = job.enter_context(Meddler(job.port))
        job.begin()
        # A record's type, both bytes of its length, its text and its signature.
        for healed, place in enumerate((0, 3, 4, 9, -1), start=1):
            job.meddler.places.append(place)
            job.wait_until(lambda healed=healed: job.count("has healed") >= healed)
        job.finish()
        assert not job.count(faults.SUCCEEDED)


@pytest.mark.parametrize(("schedulers", "workers"), [(None, 0), (0, None)])
def test_roles_must_agree_on_encryption(schedulers, workers):
    with Job(2) as job:
        scheduler = job.start("scheduler", BYTEPS_ENCRYPT=schedulers)
        worker = job.start("worker", INIT, BYTEPS_ENCRYPT=workers)
        all_fail_with([worker], "ConfigError", "its BYTEPS_ENCRYPT differs")
        scheduler.wait_for_output("turned away, since its BYTEPS_ENCRYPT differs")


def test_a_system_that_forbids_tls_1_3_is_named(tmp_path):
    lines = ["openssl_conf=all", "[all]", "ssl_conf=ssl", "[ssl]", "system_default=own", "[own]"]
    (tmp_path / "openssl.cnf").write_text("\n".join([*lines, "MaxProtocol=TLSv1.2", ""]))
    with Job(2, OPENSSL_CONF=tmp_path / "openssl.cnf") as job:
        all_fail_with([job.start("scheduler")], "configuration forbids TLS 1.3")


def test_the_start_up_line_says_that_rdma_is_not_encrypted():
    with Job(2, DMLC_ENABLE_RDMA="fabric", FI_PROVIDER="tcp;ofi_rxm") as job:
        job.start_all(INIT).succeed()
        assert job.count("over fabric, set up on lo, with tensors not encrypted.") == 1
