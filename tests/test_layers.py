"""Imports and includes run one way, as docs/architecture.md lists them."""

import ast
import graphlib
import importlib.util
import re

from jobs import ROOT

# Each part may use itself, and those that it names.
NEUTRAL = "the framework-neutral layer"
PYTHON = {
    "_launcher": {"_bench", NEUTRAL},
    "compat": {"keras", "mxnet", "tensorflow", "torch", NEUTRAL},
    "_bench": {"numpy", NEUTRAL},
    "keras": {"tensorflow", NEUTRAL},
    "mxnet": {NEUTRAL},
    "numpy": {NEUTRAL},
    "ray": {NEUTRAL},
    "tensorflow": {NEUTRAL},
    "torch": {NEUTRAL},
    NEUTRAL: set(),
}
FRAMEWORKS = {"keras", "mxnet", "ray", "tensorflow", "torch"}
CPP = {
    "ps_core/binding": {"ps_core/node", "ps_core/control", "ps_core/data", "ps_core/coding"},
    "ps_core/node": {"ps_core/control", "ps_core/data", "ps_core/coding"},
    "ps_core/control": {"ps_core/data"},
    "ps_core/data": {"ps_core/coding"},
    "ps_core/coding": set(),
    "ps_core/kernels": set(),
    "ps_core/watch": set(),
    "ps_core": set(),
    "transports/fabric": {"transports/rdma"},
    "transports/verbs": {"transports/rdma"},
    "transports/rdma": {"transports/tcp"},
    "transports/shm": set(),
    "transports/tcp": set(),
    "transports": set(),
}
FOR_ALL_OF_THE_CORE = {"ps_core", "ps_core/kernels", "ps_core/watch", "transports"}


def python_modules():
    for folder, package in (("byteps_like", "byteps_like"), ("launcher", "byteps_like._launcher")):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            yield ".".join([package, *parts]).removesuffix(".__init__"), path


MODULES = dict(python_modules())


def imports(module, nodes):
    path = MODULES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in nodes(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base


def python_part(module):
    if module.startswith("byteps_like.tensorflow.keras"):  # BytePS's second name for it.
        return "keras"
    if module == "byteps_like._torch_plugin":  # Its entry point, which must load quickly.
        return "torch"
    first = [*module.split("."), ""][1]
    return first if first in PYTHON else NEUTRAL


def test_python_imports_only_what_lies_below():
    wrong = [
        (module, used)
        for module in MODULES
        for used in imports(module, ast.walk)
        if used in MODULES
        and python_part(used) not in {python_part(module), *PYTHON[python_part(module)]}
    ]
    assert len(MODULES) > 100
    assert wrong == []


def at_load(tree):
    return tree.body


def test_no_module_needs_itself_to_load():
    graph = {module: set(imports(module, at_load)) & MODULES.keys() for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()


def test_only_plugins_load_a_framework():
    for module in MODULES:
        if python_part(module) not in {*FRAMEWORKS, "compat"}:
            loaded = {name.partition(".")[0] for name in imports(module, at_load)}
            assert not loaded & FRAMEWORKS, module


def cpp_part(name):
    return "ps_core/node" if name.startswith("ps_core/node") else name.rpartition("/")[0]


def test_cpp_includes_only_what_lies_below():
    files = [path for top in ("ps_core", "transports") for path in (ROOT / top).rglob("*.[ch]*")]
    wrong = []
    for path in files:
        name = str(path.relative_to(ROOT))
        part = cpp_part(name)
        allowed = {
            part,
            *CPP[part],
            *(FOR_ALL_OF_THE_CORE if "ps_core" in part else ["transports"]),
        }
        for used in re.findall(r'#include "(.*)"', path.read_text()):
            if cpp_part(used) not in allowed and name != "transports/van.cc":  # It makes the vans.
                wrong.append((name, used))
    assert len(files) > 100
    assert wrong == []
