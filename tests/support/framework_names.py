"""Finds the private names of TensorFlow, Keras or MXNet that a module uses, by its source."""

import ast
import functools
import re

from jobs import ROOT

PACKAGE = ROOT / "byteps_like"
# Names without an underscore that are private all the same, and private modules.
UNDOCUMENTED = {
    "__internal__",
    "ag_pass_through",
    "capture_call_time_value",
    "control_outputs",
    "experimental_acd_manager",
    "function_captures",
    "is_control_flow_graph",
}
PRIVATE_MODULES = (
    "tensorflow.python",
    "tensorflow.compiler",
    "keras.src",
    "tf_keras.src",
    "mxnet.base",
    "jax._src",
)
OF_PYTHON = {"_replace", "_asdict", "_fields", "_fields_"}  # Of NamedTuple and ctypes.


def _is_private(name):
    return name in UNDOCUMENTED or re.fullmatch(r"_(?!_|byteps_like)\w+", name)


def _attributes(tree):
    """What it reaches by a dot or names in a string, and the methods that it defines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.ClassDef):
            yield from (one.name for one in node.body if isinstance(one, ast.FunctionDef))


def _definitions(tree):
    """The members of its classes, and what they store on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if isinstance(node.value, ast.Name) and node.value.id == "self":
                yield node.attr
        elif isinstance(node, ast.ClassDef):
            for one in node.body:
                if isinstance(one, ast.FunctionDef):
                    yield one.name
                elif isinstance(one, ast.AnnAssign | ast.Assign):
                    names = (name for name in ast.walk(one) if isinstance(name, ast.Name))
                    yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def _private_imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (base + alias.name for alias in node.names)
            yield from (name for name in names if name.startswith(PRIVATE_MODULES))


def _parse(path):
    return ast.parse(path.read_text())


def _is_internals(path):
    return path.name.endswith("_internals.py")


@functools.cache
def _our_names():
    """Those that the plugins and the layers below them define."""
    paths = [path for path in PACKAGE.rglob("*.py") if "torch" not in path.parts]
    return {
        name for path in paths if not _is_internals(path) for name in _definitions(_parse(path))
    }


def listed_in(internals, own=()):
    """The framework's private names in that module. `own` are those of the module's own classes."""
    names = set(filter(_is_private, _attributes(_parse(PACKAGE / internals))))
    return names - OF_PYTHON - set(own)


def used_outside(plugins, listed):
    """Each use of a listed name in the plugins' other modules, or of one that is not ours."""
    allowed = (_our_names() | OF_PYTHON) - set(listed)
    paths = [path for plugin in plugins for path in (PACKAGE / plugin).rglob("*.py")]
    assert paths
    found = set()
    for path in paths:
        if not _is_internals(path):
            tree = _parse(path)
            names = {*filter(_is_private, _attributes(tree)), *_private_imports(tree)} - allowed
            found |= {f"{path.relative_to(PACKAGE)}: {name}" for name in names}
    return sorted(found)
