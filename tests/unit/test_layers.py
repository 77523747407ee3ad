"""The source keeps the shape that docs/internals/architecture.md describes."""

import ast
import graphlib
import importlib.util
import re
from collections import defaultdict
from pathlib import Path

import pytest
from jobs import ROOT

MAX_MODULES_IN_A_FOLDER = 20

# In each folder, a part may use only the parts before it. Others need only be free of cycles.
ORDER = {
    "byteps_like": """
        _errors _text _log _frameworks _native _config _host _recording _roles _bootstrap _job _ops
        _compression _tables _training elastic server numpy ray torch _torch_autoload _keras
        tensorflow jax keras mxnet compat
    """,
    "launcher": "log hostfile local diagnostics bench gpu agent cluster commands",
    "ps_core": """
        kernels telemetry coding tables packing topology protocol ops schedule endpoint recovery
        match exchange io control node binding
    """,
    "ps_core/control": "scheduler client",
    "transports": "tcp shm rdma verbs fabric",
}
FRAMEWORKS_OF_PLUGINS = {
    "torch": {"torch"},
    "tensorflow": {"tensorflow", "keras"},
    "jax": {"jax"},
    "keras": {"tensorflow", "keras", "torch", "jax"},
    "mxnet": {"mxnet"},
    "ray": {"ray"},
    "compat": {"torch", "tensorflow", "keras", "mxnet"},
    "gpu": {"torch"},  # The launcher's programs for ranks with GPUs.
}
# Each is a second name for something above it, or makes what lies above it.
UPWARD = ("byteps_like/tensorflow/keras/", "transports/van.cc")


def sources(pattern, *folders):
    return sorted(
        path.relative_to(ROOT) for folder in folders for path in (ROOT / folder).rglob(pattern)
    )


def module_name(path):
    name = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
    return re.sub(r"^launcher", "byteps_like._launcher", name)


PYTHON = {
    path: ast.parse((ROOT / path).read_text())
    for path in sources("*.py", "byteps_like", "launcher")
}
PATHS = {module_name(path): path for path in PYTHON}
CPP = sources("*.h", "ps_core", "transports") + sources("*.cc", "ps_core", "transports")


def imported_names(path, nodes):
    package = module_name(path.with_name("__init__.py"))
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{base}.{alias.name}" if f"{base}.{alias.name}" in PATHS else base


def dependencies():
    """Each file with each of ours that it imports or includes, also lazily or only for types."""
    for path, tree in PYTHON.items():
        names = imported_names(path, ast.walk(tree))
        yield from ((path, PATHS[name]) for name in names if name in PATHS)
    for path in CPP:
        names = re.findall(r'#include "((?:ps_core|transports)/.*)"', (ROOT / path).read_text())
        yield from ((path, Path(name)) for name in names)


def parts_of(path):
    """A header and its source file count apart, so two classes of a folder may call each other."""
    return Path(str(path).removesuffix(".py")).parts


def uses_by_folder():
    """For each folder, which of its modules and subfolders use which, with an example of each."""
    uses = defaultdict(dict)
    for user, used in dependencies():
        if not str(user).startswith(UPWARD):
            steps = zip(parts_of(user), parts_of(used), strict=False)
            for depth, (own, other) in enumerate(steps):
                if own != other:
                    uses["/".join(user.parts[:depth])][own, other] = f"{user} uses {used}"
                    break
    return uses


USES = uses_by_folder()


def test_the_source_is_found():
    assert len(PYTHON) > 200
    assert len(CPP) > 200
    assert set(USES[""]) == {("launcher", "byteps_like"), ("ps_core", "transports")}


@pytest.mark.parametrize("folder", sorted(USES))
def test_nothing_needs_itself(folder):
    graph = graphlib.TopologicalSorter()
    for user, used in USES[folder]:
        graph.add(user, used)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        pytest.fail("; ".join(USES[folder][pair] for pair in zip(cycle[1:], cycle, strict=False)))


@pytest.mark.parametrize("folder", ORDER)
def test_each_part_uses_only_those_before_it(folder):
    order = ORDER[folder].split()
    subfolders = {
        path.parent.relative_to(folder).parts[:1]
        for path in [*PYTHON, *CPP]
        if path.is_relative_to(folder)
    }
    assert {name for parts in subfolders for name in parts} <= set(order)
    # The files directly in a C++ folder are the base of its subfolders. Python's are entry points.
    unlisted = len(order) if folder in ("byteps_like", "launcher") else -1

    def height(part):
        return order.index(part) if part in order else unlisted

    uses = USES[folder].items()
    assert [
        why for (user, used), why in uses if height(user) < height(used) and used != "__init__"
    ] == []


def test_only_a_plugin_loads_its_framework():
    frameworks = set().union(*FRAMEWORKS_OF_PLUGINS.values())
    for path, tree in PYTHON.items():
        loaded = {name.partition(".")[0] for name in imported_names(path, tree.body)}
        assert loaded & frameworks <= FRAMEWORKS_OF_PLUGINS.get(path.parts[1], set()), path


@pytest.mark.parametrize("folder", sorted({str(path.parent) for path in [*PYTHON, *CPP]}))
def test_a_folder_is_small_and_says_what_it_is_for(folder):
    modules = {path.stem for path in [*PYTHON, *CPP] if str(path.parent) == folder} - {"__init__"}
    assert len(modules) <= MAX_MODULES_IN_A_FOLDER
    package = PYTHON.get(Path(folder, "__init__.py"))
    assert ast.get_docstring(package) if package else (ROOT / folder / "README.md").read_text()


def test_each_module_and_header_begins_with_its_subject():
    assert [path for path, tree in PYTHON.items() if not ast.get_docstring(tree)] == []
    headers = (path for path in CPP if path.suffix == ".h")
    assert [path for path in headers if not (ROOT / path).read_text().startswith("// ")] == []


def files_with(pattern):
    return {str(path) for path in PYTHON if re.search(pattern, (ROOT / path).read_text())}


def test_nothing_reads_frames_or_walks_the_garbage_collector():
    pattern = r"_getframe|currentframe|_current_frames|inspect\.stack|f_back|\bgc\.get_"
    assert files_with(pattern) == {"byteps_like/_roles/stacks.py"}  # It only prints them.


def test_the_environment_is_written_only_for_other_programs():
    writers = files_with(r"os\.environ(\[[^]]*\] *=[^=]| *\|=|\.(update|pop|setdefault))|putenv")
    assert writers == {
        "byteps_like/_bootstrap/tasks.py",  # For a task's children.
        "byteps_like/_host/threads.py",  # For OpenMP and TensorFlow.
        "byteps_like/_job/exports.py",  # For the script and its children.
        "byteps_like/compat/__main__.py",  # For the script's interpreter.
        "byteps_like/ray/_actors.py",  # There it does what a launcher does for a new process.
        "byteps_like/torch/_backend/guard.py",  # For a rank's children.
        "byteps_like/torch/_backend/rendezvous.py",  # For torch.distributed.
        "byteps_like/torch/_backend/trainers.py",  # For Accelerate.
        "byteps_like/torch/_local_stage/groups.py",  # For NCCL's backend, while it is made.
    }
