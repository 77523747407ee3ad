"""Every van passes conformance.cc. tests/system/rdma/test_verbs.py runs it on Soft-RoCE."""

import re
from pathlib import Path

import pytest
from suites import gtest_cases, run_gtest

CASES = gtest_cases(Path(__file__).with_name("conformance.cc"))


@pytest.mark.parametrize("van", ["tcp", "tcp_unencrypted", "shm"])
def test_van_conforms(native, van):
    run_gtest(native("conformance"), CASES, van)


@pytest.mark.parametrize("provider", ["tcp;ofi_rxm", "shm"])
def test_fabric_conforms(native, provider):
    run_gtest(native("conformance"), CASES, "fabric", {"FI_PROVIDER": provider})


@pytest.mark.parametrize("free_regions", [None, 1])
def test_fabric_conforms_on_the_strictest_provider(native, free_regions):
    variables = {"FI_PROVIDER": "tcp", "LD_PRELOAD": native("strict_fabric.so")}
    variables["STRICT_FABRIC_FREE_REGIONS"] = free_regions
    variables["ASAN_OPTIONS"] = "verify_asan_link_order=0"
    output = run_gtest(native("conformance"), CASES, "fabric", variables)
    assert int(re.search(r"shuffled (\d+)", output)[1]) > 1000
