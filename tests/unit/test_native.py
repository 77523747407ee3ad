"""The core's unit tests: one test here for each GoogleTest case in the folder native/."""

from pathlib import Path

import pytest
from suites import gtest_cases, gtest_listing, run_gtest

SOURCES = sorted(Path(__file__).with_name("native").glob("*.cc"))
CASES = [case for source in SOURCES for case in gtest_cases(source)]


@pytest.fixture(scope="module")
def program(native):
    return native("unit")


def test_the_program_has_exactly_the_cases_of_the_sources(program):
    assert CASES
    assert sorted(set(gtest_listing(program).values())) == sorted(CASES)


@pytest.mark.parametrize("case", CASES)
def test_case(program, case):
    run_gtest(program, [case])
