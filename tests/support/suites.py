"""Runs a whole GoogleTest or pytest suite in a child process, and checks exactly what passed.

An exit status of 0 proves little: a suite that is empty, or that skips everything, has it too.
Both functions take `start`, which makes the process from a command and its variables. It is
`jobs.Process`, or `guest.in_guest(...)` for a suite that runs in the emulated machine.
"""

import functools
import json
import re
import subprocess
from xml.etree import ElementTree

from jobs import WAIT_TIMEOUT, Process


def gtest_cases(source):
    """Returns "Suite.Case" for each test that a C++ file defines."""
    macros = re.findall(
        r"^(?:TYPED_)?TEST(?:_[FP])?\(\s*(\w+),\s*(\w+)\)", source.read_text(), re.M
    )
    assert macros, f"{source} defines no test"
    return [f"{suite}.{case}" for suite, case in macros]


@functools.cache
def gtest_listing(program):
    """Returns a dictionary from the full name of each test in a program to its "Suite.Case".

    The two differ for a test with parameters, such as "Vans/Conformance.KeepsManyLinksApart/tcp".
    """
    command = [program, "--gtest_list_tests"]
    names, suite = [], ""
    for line in subprocess.check_output(command, text=True, timeout=WAIT_TIMEOUT).splitlines():
        if line.startswith("  "):
            names.append(suite + line.split()[0])
        elif line:
            suite = line.split()[0]
    return {
        name: re.sub(r"^(?:\w+/)?([A-Za-z]\w*)(?:/\w+)?(\.\w+).*", r"\1\2", name) for name in names
    }


def run_gtest(program, cases, parameter=None, variables=None, start=Process, seconds=WAIT_TIMEOUT):
    """Runs these cases of a GoogleTest program, and returns its output. Every case must pass.

    A case with parameters runs with each of them, or only with the one named `parameter`.
    """
    listing = gtest_listing(program)
    wanted = [name for name, case in listing.items() if case in cases]
    if parameter is not None:
        wanted = [name for name in wanted if name.endswith(f"/{parameter}")]
    assert cases and {listing[name] for name in wanted} == set(cases), "the program lacks a case"
    command = [program, f"--gtest_filter={':'.join(wanted)}", "--gtest_output=json:report.json"]
    with start(command, variables or {}) as process:
        output = process.succeed(seconds)
        report = json.loads((process.directory / "report.json").read_text())
    passed = [
        f"{suite['name']}.{test['name']}"
        for suite in report["testsuites"]
        for test in suite["testsuite"]
        if test["result"] == "COMPLETED" and "failures" not in test
    ]
    assert sorted(passed) == sorted(wanted), f"a case was skipped:\n{output}"
    return output


def run_pytest(python, arguments, count, variables=None, start=Process, seconds=WAIT_TIMEOUT):
    """Runs pytest, and returns its output. Exactly `count` tests must run, and each must pass.

    `python` is the interpreter's command, as a list.
    """
    command = [*python, "-m", "pytest", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
    command += ["--junitxml=report.xml", *arguments]
    # Other packages' plugins would only slow the start.
    with start(command, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1} | (variables or {})) as process:
        output = process.succeed(seconds)
        (report,) = ElementTree.parse(process.directory / "report.xml").iter("testsuite")
    assert report.get("skipped") == "0", f"a test was skipped:\n{output}"
    assert report.get("tests") == str(count), f"{count} tests were expected:\n{output}"
    return output
