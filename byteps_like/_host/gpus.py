"""Finds this host's NVIDIA GPUs, their CPUs, and the order in which CUDA will number them.

Nothing here loads CUDA. `read_gpus` asks nvidia-smi, which opens no CUDA context, and lists only
the GPUs that a container or a cgroup allows.
"""

from __future__ import annotations

import itertools
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .._config.cpu_lists import parse_cpus

_QUERY = ("nvidia-smi", "--query-gpu=pci.bus_id,uuid,name", "--format=csv,noheader")
_LINE = re.compile(r"([0-9A-Fa-f]+):([0-9A-Fa-f:.]+), (\S+), (.*)")
_GPU_NAME = re.compile(r"[0-9]|GPU-|MIG-")  # How an index or a UUID begins.


class Gpu(NamedTuple):
    """A GPU, and where it is attached."""

    uuid: str
    model: str
    node: int  # Its NUMA node, or -1 if the kernel does not know it.
    socket_cpus: frozenset[int]  # The CPUs of that node's socket. Empty without a node.


def _query(seconds: float) -> str:
    """Return what nvidia-smi prints, or nothing if it is missing, fails or takes too long."""
    try:
        process = subprocess.Popen(
            _QUERY, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError:
        return ""
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        process.kill()  # subprocess.run would now wait for it, but a hung driver never lets it die.
        return ""
    return "" if process.returncode else output.decode(errors="replace")


def _attachment(root: Path, address: str) -> tuple[int, frozenset[int]]:
    """Return the NUMA node of a PCI device, and the CPUs of that node's socket."""
    device = root / "sys/bus/pci/devices" / address
    try:
        node = int((device / "numa_node").read_text())
        cpus = parse_cpus((device / "local_cpulist").read_text())
        if node >= 0 and cpus:
            socket = root / f"sys/devices/system/cpu/cpu{min(cpus)}/topology/core_siblings_list"
            return node, cpus | parse_cpus(socket.read_text())
    except (OSError, ValueError):  # A sandbox may hide these files.
        pass
    return -1, frozenset()


def read_gpus(seconds: float, root: Path = Path("/")) -> list[Gpu]:
    """Return the GPUs in the order of their PCI addresses, or none if they cannot be listed.

    nvidia-smi gets `seconds` to answer. Tests give another `root` folder.
    """
    gpus = {}
    for line in _query(seconds).splitlines():
        if (match := _LINE.fullmatch(line)) is None:
            return []  # Without this GPU, the later ones would get wrong numbers.
        domain, rest = int(match[1], 16), match[2].lower()
        gpus[domain, rest] = Gpu(match[3], match[4], *_attachment(root, f"{domain:04x}:{rest}"))
    return [gpus[address] for address in sorted(gpus)]


def _gpus_in(listed: str) -> list[str]:
    """CUDA stops reading a list at an entry that names no GPU, such as -1 or Slurm's NoDevFiles."""
    return list(itertools.takewhile(_GPU_NAME.match, map(str.strip, listed.split(","))))


def listed_gpus(environ: Mapping[str, str]) -> list[str] | None:
    """Return the indices and UUIDs in CUDA_VISIBLE_DEVICES, or None if that hides no GPU."""
    listed = environ.get("CUDA_VISIBLE_DEVICES", "all").strip()
    return None if listed == "all" else _gpus_in(listed)


def visible_gpus(environ: Mapping[str, str], devices: Path = Path("/dev")) -> int:
    """Count the GPUs that the ranks may use.

    CUDA_VISIBLE_DEVICES decides if it is set. NVIDIA_VISIBLE_DEVICES is an instruction to the
    container's runtime, and counts only if it is a list or `none`. With other values, such as the
    `void` that CDI sets, the GPUs have come in some other way, so the device files are counted.
    """
    if (listed := listed_gpus(environ)) is not None:
        return len(listed)
    of_container = environ.get("NVIDIA_VISIBLE_DEVICES", "").strip()
    if (listed := _gpus_in(of_container)) or of_container == "none":
        return len(listed)
    return sum(bool(re.fullmatch(r"nvidia\d+", path.name)) for path in devices.iterdir())


def in_cudas_order(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs that CUDA will call 0, 1 and so on, as far as that can be told.

    `gpus` are in the order of their PCI addresses. CUDA keeps that order among GPUs of one model.
    Unless CUDA_DEVICE_ORDER says otherwise it puts faster models first, by a rule of its own.
    """
    has_one_model = len({gpu.model for gpu in gpus}) == 1
    numbered = gpus if has_one_model or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" else []
    if (listed := listed_gpus(environ)) is None:
        return list(numbered)
    visible: list[Gpu] = []
    for entry in listed:
        if entry.startswith("GPU-"):  # The beginning of a UUID is enough.
            meant = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
        else:
            meant = [gpu for index, gpu in enumerate(numbered) if entry == str(index)]
        if len(meant) != 1:  # CUDA too stops at an entry that names no GPU.
            break
        visible += meant
    return visible
