"""The core's tests again, on a core that is built with the sanitizers.

By default a short set runs. With SANITIZE=all, all do that can: the sanitizers' own
memory, threads and descriptors spoil the tests of resources.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
from jobs import ROOT, Process

SHORT = [
    "test_properties.py::test_random_operations_in_a_random_job[0]",
    "test_lost_servers.py::test_killed_servers_and_their_replacements_change_no_bit[threads]",
    "test_lost_servers.py::test_compressors_go_on_without_the_servers_state",
    "test_failures.py::test_a_killed_rank_on_one_machine[0]",
    "../package/test_elastic.py::test_the_survivors_go_on_from_the_last_commit[raise]",
]
# Native programs, and the tests that measure memory.
UNFIT = ["sanitizers", "kernels", "policies", "decoders", "resources", "gibibytes", "fallen_silent"]
ALL = [".", "../package/test_elastic.py", "-k", f"not ({' or '.join(UNFIT)})"]


def with_core(module, directory):
    """A copy of the package that takes the place of the installed one."""
    package = directory / "byteps_like"
    shutil.copytree(ROOT / "byteps_like", package, ignore=shutil.ignore_patterns("_core.*.so"))
    shutil.copytree(ROOT / "launcher", package / "_launcher")
    shutil.copy(module, package / f"_core{sysconfig.get_config_var('EXT_SUFFIX')}")
    return package


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(("kind", "runtime"), [("address", "libasan.so"), ("thread", "libtsan.so")])
def test_the_sanitizers_find_nothing(native, tmp_path, kind, runtime):
    """The build with AddressSanitizer has UBSan too."""
    package = with_core(native(f"_core_{kind}.so"), tmp_path)
    # Reports go to files, since many tests expect their roles to fail anyway.
    options = f"log_path={tmp_path}/report"
    variables = {
        "PYTHONPATH": tmp_path,
        "LD_PRELOAD": f"{library(runtime)} {library('libstdc++.so')}",
        "ASAN_OPTIONS": f"{options}:detect_leaks=0",  # Python frees little at its exit.
        "UBSAN_OPTIONS": f"{options}:print_stacktrace=1",
        # A node that Python never frees leaves its thread finished, but not joined.
        "TSAN_OPTIONS": f"{options}:die_after_fork=0:report_thread_leaks=0",
        "OPENBLAS_NUM_THREADS": 1,
    }
    show = [sys.executable, "-c", "from byteps_like import _core; print(_core.__file__)"]
    with Process(show, variables) as probe:
        assert probe.succeed().startswith(str(package))
    is_short = os.environ.get("SANITIZE") != "all"
    tests = [
        f"{ROOT}/tests/ps_core/{one}" if one[0] in ".t" else one
        for one in (SHORT if is_short else ALL)
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    with Process(command, variables) as suite:
        status = suite.wait(600 if is_short else 7000)
        reports = [file.read_text()[:6000] for file in tmp_path.glob("report.*")]
        assert not reports, reports[0]
        assert status == 0, suite.output
        print(re.search(r"\d+ passed.*", suite.output)[0])
