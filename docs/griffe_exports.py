"""A Griffe extension that shows a plugin's assigned calls as functions in the API reference.

Griffe reads the source without running it, so it takes these three assignments for plain values:

    allreduce = _tensors.allreduce              # A method, bound to an instance.
    byteps_push_pull = push_pull_async_inplace  # Another name of a function.
    barrier = _wrapper(barriers.barrier)        # A function inside a wrapper.
"""

from __future__ import annotations

from typing import Any

import griffe


def _target(module: griffe.Module, expression: object) -> griffe.Object | None:
    """Return the object of this package that a name or a dotted name in `module` stands for."""
    if not isinstance(expression, griffe.ExprName | griffe.ExprAttribute):
        return None
    first, *rest = str(expression).split(".")
    try:
        found = module.get_member(first)
        for name in rest:
            if found.is_attribute and isinstance(found.value, griffe.ExprCall):  # An instance.
                found = module.modules_collection[found.value.function.canonical_path]
            found = found.all_members[name]
        return found.final_target if found.is_alias else found
    except (KeyError, griffe.AliasResolutionError):
        return None


def _assigned_function(module: griffe.Module, value: object) -> griffe.Function | None:
    if isinstance(value, griffe.ExprCall) and len(value.arguments) == 1:
        value = value.arguments[0]
    found = _target(module, value)
    return found if isinstance(found, griffe.Function) else None


def _renamed(function: griffe.Function, name: str) -> griffe.Function:
    parameters = [parameter for parameter in function.parameters if parameter.name != "self"]
    copy = griffe.Function(
        name, parameters=griffe.Parameters(*parameters), returns=function.returns
    )
    if function.docstring:
        copy.docstring = griffe.Docstring(
            function.docstring.value,
            parent=copy,
            parser=function.docstring.parser,
            parser_options=function.docstring.parser_options,
        )
    return copy


class AssignedFunctions(griffe.Extension):
    """Replaces each exported assignment of a function with that function's signature and text."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for name, member in list(pkg.members.items()):
            if member.is_alias:
                continue
            if member.is_module:
                self.on_package(pkg=member)
            elif member.is_attribute and member.is_exported:
                function = _assigned_function(pkg, member.value)
                if function:
                    pkg.set_member(name, _renamed(function, name))
