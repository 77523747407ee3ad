"""The vans that use TCP pass healing.cc."""

from pathlib import Path

import pytest
from suites import gtest_cases, run_gtest

CASES = gtest_cases(Path(__file__).with_name("healing.cc"))


@pytest.mark.parametrize("van", ["tcp", "tcp_unencrypted", "fabric"])
def test_links_heal(native, van, tmp_path):
    # libfabric 1.17 leaks a connection that it has accepted, if the endpoint closes before the
    # peer's first message. These cases cut connections at any moment. The conformance suite still
    # finds the objects of libfabric that we do not close.
    (tmp_path / "known").write_text("leak:libfabric.so")
    variables = {"FI_PROVIDER": "tcp;ofi_rxm", "LSAN_OPTIONS": f"suppressions={tmp_path}/known"}
    run_gtest(native("healing"), CASES, van, variables)
