"""Lists the installed packages that matter to a job, and finds those that do not go together."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

import byteps_like
from byteps_like._frameworks import OLDEST

from .findings import Finding

# For each module, a pattern for the names of the distributions that provide it.
_PROVIDERS = {
    "byteps_like": "byteps-like",
    "numpy": "numpy",
    "torch": "torch",
    "tensorflow": r"tensorflow(-cpu|-gpu|-rocm|-aarch64|-cpu-aws)?|tf-nightly(-cpu)?",
    "keras": r"keras(-nightly)?",
    "mxnet": r"mxnet(-cu\d+|-mkl|-native)*",
}
_SUPPORTED = {name: f">={oldest}" for name, oldest in OLDEST.items()} | {"mxnet": "==1.9.*"}
# (releases of the package, the NumPy that they need). Their own metadata lacks these limits.
_NUMPY_LIMITS = {"torch": ("<2.3", "<2"), "mxnet": ("<2", "<1.24")}


def _fits(version: str, specifiers: str) -> bool:
    """Whether a version meets the specifiers. A version that cannot be parsed passes."""
    try:
        return SpecifierSet(specifiers).contains(version, prereleases=True)
    except InvalidVersion:
        return True


class Packages:
    """The installed packages, by their metadata. Importing a framework is slow and may crash.

    Attributes:
        versions: The version of Python, and of each module in `_PROVIDERS` that is installed.
    """

    def __init__(self) -> None:
        self._installed: dict[str, list[metadata.Distribution]] = {}
        for folder in dict.fromkeys(map(os.path.realpath, sys.path)):
            found: dict[str, list[metadata.Distribution]] = defaultdict(list)
            for each in metadata.distributions(path=[folder]):
                found[canonicalize_name(each.metadata["Name"] or "")].append(each)
            self._installed = {**found, **self._installed}  # An earlier folder hides a later one.
        self._providers = {
            module: [name for name in self._installed if re.fullmatch(pattern, name)]
            for module, pattern in _PROVIDERS.items()
        }
        self.versions = {"python": platform.python_version()} | {
            module: self._installed[names[0]][0].version
            for module, names in self._providers.items()
            if names
        }
        self.versions["byteps_like"] = byteps_like.__version__

    def findings(self) -> Iterator[Finding]:
        """Report distributions that overwrite each other, and requirements that are not met."""
        for module, names in self._providers.items():
            copies = [(name, each.version) for name in names for each in self._installed[name]]
            if len(set(copies)) > 1:
                listed = " and ".join(f"{name} {version}" for name, version in sorted(copies))
                yield Finding(
                    "conflicting-packages",
                    module,
                    f"{listed} are installed over each other, and share the files of `{module}`.",
                    f"Run `pip uninstall {' '.join(sorted(names))}` until none is left, and "
                    "install one of them again.",
                )
            elif names:
                yield from self._unmet_needs(module, self._installed[names[0]][0])

    def _unmet_needs(self, module: str, distribution: metadata.Distribution) -> Iterator[Finding]:
        user = f"{module} {self.versions[module]}"
        needs = [("byteps_like", module, _SUPPORTED.get(module, ""))]
        if module in _NUMPY_LIMITS and _fits(self.versions[module], _NUMPY_LIMITS[module][0]):
            needs.append((user, "numpy", _NUMPY_LIMITS[module][1]))
        for text in distribution.requires or ():
            try:
                need = Requirement(text)
            except InvalidRequirement:
                continue
            if need.name in _PROVIDERS and (not need.marker or need.marker.evaluate({"extra": ""})):
                needs.append((user, need.name, str(need.specifier)))
        for who, name, wanted in needs:
            if name in self.versions and not _fits(self.versions[name], wanted):
                yield Finding(
                    "mismatched-packages",
                    name,
                    f"{who} needs {name}{wanted}, but {self.versions[name]} is installed.",
                    f"Run `pip install '{name}{wanted}'`.",
                )
