import re

import pytest
from guest import ADDRESSES, run_in_guest
from jobs import Process

pytestmark = pytest.mark.timeout(900)


def check_passed(output):
    assert int(re.search(r"PASSED  \] (\d+)", output)[1]) > 10


@pytest.mark.parametrize("van", ["tcp", "shm"])
def test_van_conforms(native, van):
    with Process([native("conformance"), f"--gtest_filter=*/{van}"]) as suite:
        check_passed(suite.succeed())


@pytest.mark.parametrize("provider", ["tcp;ofi_rxm", "shm"])
def test_fabric_conforms(native, provider):
    variables = {"FI_PROVIDER": provider}
    with Process([native("conformance"), "--gtest_filter=*/fabric"], variables) as suite:
        check_passed(suite.succeed())


def test_fabric_conforms_on_the_strictest_provider(native):
    variables = {"FI_PROVIDER": "tcp", "LD_PRELOAD": native("strict_fabric.so")}
    variables["ASAN_OPTIONS"] = "verify_asan_link_order=0"
    with Process([native("conformance"), "--gtest_filter=*/fabric"], variables) as suite:
        check_passed(suite.succeed())
        assert int(re.search(r"shuffled (\d+)", suite.output)[1]) > 1000


@pytest.mark.parametrize(("van", "devices"), [("verbs", 1), ("verbs", 2), ("fabric", 2)])
def test_van_conforms_on_soft_roce(soft_roce, native, van, devices):
    command = [native("conformance"), f"--gtest_filter=*/{van}"]
    variables = {"LISTEN_ON": f"{ADDRESSES['rxe0']}:0", "FI_UNIVERSE_SIZE": 16}
    check_passed(run_in_guest(command, 600, devices, **variables))


def test_choices_of_ports_and_memory(native):
    with Process([native("choices")]) as suite:
        assert "PASSED" in suite.succeed()
