"""tests/requirements.ini must keep up with the tests, or ./dev would install too little."""

import ast
import re
import sys

import pytest
from requirements import TABLE, TESTS, main, names_in, requirements_of, selected_files, values

SECTIONS = TABLE.sections()
TEST_FILES = selected_files([])


def packages_imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


def test_the_table_knows_every_package_that_a_test_imports():
    files = [file for file in TESTS.rglob("*.py") if not file.is_relative_to(TESTS / "benchmarks")]
    known = {*sys.stdlib_module_names, *(file.stem for file in files), "byteps_like"}
    known |= {module.partition(".")[0] for module in values("imports", SECTIONS)}
    unknown = {(file.name, package) for file in files for package in packages_imported_by(file)}
    assert sorted(pair for pair in unknown if pair[1] not in known) == []


def test_everything_that_the_table_names_exists():
    assert [path for path in values("tests", SECTIONS) if not (TESTS / path).exists()] == []
    used = set().union(*map(names_in, TESTS.rglob("*.py")))
    assert [name for name in values("names", SECTIONS) if name not in used] == []
    extras = re.findall(r"^(\w+) = \[", (TESTS.parent / "pyproject.toml").read_text(), re.M)
    assert [extra for extra in values("extras", SECTIONS) if extra not in extras] == []
    keys = {key for section in SECTIONS for key in TABLE[section]} - TABLE.defaults().keys()
    assert keys == {"apt", "extras", "pip", "imports", "names", "tests"}


def test_unit_tests_start_no_job_and_need_only_what_the_quick_check_installs():
    for file in (file for file in TEST_FILES if file.is_relative_to(TESTS / "unit")):
        assert requirements_of(file) <= {"pytest", "native", "torch"}, file
        assert not re.search(r"\b(Job|Process|Popen|jobs\.run)\(", file.read_text()), file


@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        ("integration/numpy/test_numpy.py::test_handles", "pytest"),
        ("integration/core/test_lost_servers.py", "netlab pytest"),
        ("integration/keras/test_fit.py", "pytest tensorflow"),
        ("system/cluster_managers/test_ray.py", "netlab pytest ray ray-train torch"),
    ],
)
def test_a_file_gets_only_its_own_requirements(path, wanted):
    assert main("for-tests", "-x", f"{TESTS}/{path}") == wanted.split()


def test_arguments_that_select_no_path_select_every_file():
    assert selected_files(["-k", "numpy", "--ignore", str(TESTS / "system")]) == TEST_FILES
