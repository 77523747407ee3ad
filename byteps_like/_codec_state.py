"""A compressor's state, from its hosts and servers into plain data and back.

Version 1 is a dict of "format", "version", "options", "ranks" (their number), "attached" and
"tensors". Each tensor has the fields of a Form, "server" and a list of "hosts". These two hold
bytes: "error" and "momentum" are little-endian float32, one for each element. "progress" has, for
each partition, the two uint64 of its random stream, and its last learning rate and loss scale as
float64.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _barriers, _basics
from ._codecs import Codec, Form
from ._errors import UsageError
from ._objects import allgather_object
from ._process_sets import ProcessSet
from ._slots import Access, Field, Place

FORMAT, VERSION = "byteps_like compressor", 1
_PROGRESS_BYTES = 32


def _options_of(codec: Codec) -> dict[str, Any]:
    return codec._options._asdict() if codec._options else {}


def _parts(
    codec: Codec, ranks: ProcessSet, form: Form, on_host: bool
) -> Iterator[tuple[str, Place, int]]:
    """Each with its key and its size in bytes."""
    elements, partition, _ = form
    options, partitions = _options_of(codec), -(-elements // partition)
    for key, is_kept, each, size in (
        ("error", options["ef"], partition * 4, elements * 4),
        ("momentum", options["momentum"] and on_host, partition * 4, elements * 4),
        ("progress", True, _PROGRESS_BYTES, partitions * _PROGRESS_BYTES),
    ):
        if is_kept:
            yield key, Place(ranks, codec._serial, each, getattr(Field, key.upper()), on_host), size


def _speakers(ranks: ProcessSet) -> list[int]:
    """One rank of each host. The first also sees to the servers."""
    hosts = (
        [rank for rank in host if rank in ranks.ranks] for host in _basics.node().ranks_by_host
    )
    return [host[0] for host in hosts if host]


def _settle(ranks: ProcessSet) -> None:
    for errand in _barriers.before_join:
        errand()
    _barriers.barrier(ranks)


def collect(codec: Codec, ranks: ProcessSet) -> dict[str, Any]:
    _settle(ranks)
    own = {name: form for (users, name), form in codec._tensors.items() if users == (*ranks.ranks,)}
    if codec._tensors and not own:
        raise UsageError("This compressor has served another process set. Give it as process_set.")
    # A rank that had called join() may have missed some.
    forms = {
        name: form for one in allgather_object(own, "Codec", ranks) for name, form in one.items()
    }

    def read(name: str, on_host: bool) -> dict[str, bytes]:
        found = {}
        for key, place, size in _parts(codec, ranks, forms[name], on_host):
            place.access(Access.READ, {name: (values := np.empty(size, np.uint8))})
            found[key] = values.tobytes()
        return found

    speakers = _speakers(ranks)
    sides = [True] * (_basics.rank() in speakers) + [False] * (_basics.rank() == speakers[0])
    gathered = allgather_object(
        [{name: read(name, on_host) for name in forms} for on_host in sides], "Codec", ranks
    )
    hosts = [gathered[ranks.ranks.index(speaker)] for speaker in speakers]
    tensors = {
        name: form._asdict()
        | {"server": hosts[0][1][name], "hosts": [one[0][name] for one in hosts]}
        for name, form in sorted(forms.items())
    }
    attached = codec._attachment.save() if codec._attachment else {}
    outline = {"format": FORMAT, "version": VERSION, "options": _options_of(codec)}
    return outline | {"ranks": ranks.size(), "attached": attached, "tensors": tensors}


def _form_in(tensor: Mapping[str, Any]) -> Form:
    return Form(*(tensor[field] for field in Form._fields))


def _check(codec: Codec, state: Mapping[str, Any], ranks: ProcessSet) -> None:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise UsageError("This is not what a compressor's state_dict() returns.")
    if state.get("version") != VERSION:
        raise UsageError(
            f"This compressor's state has version {state.get('version')!r}, and this release of "
            f"byteps_like reads only {VERSION}."
        )
    try:
        if state["ranks"] < 1:
            raise UsageError("This compressor's state is damaged: it has no ranks.")
        own, saved = _options_of(codec), state["options"]
        if differences := [key for key in own | saved if own.get(key) != saved.get(key)]:
            key = differences[0]
            raise UsageError(f"The state is for {key}={saved.get(key)!r}, not {own.get(key)!r}.")
        for name, tensor in state["tensors"].items():
            hosts = tensor["hosts"] or [{}]
            for side, on_host in [(tensor["server"], False), *((host, True) for host in hosts)]:
                parts = _parts(codec, ranks, _form_in(tensor), on_host)
                if any(len(side[key]) != size for key, _, size in parts):
                    raise UsageError(f'The state of "{name}" is damaged: a length is wrong.')
    except (LookupError, TypeError, ZeroDivisionError) as error:
        raise UsageError(f"This compressor's state is damaged: {error!r}") from None


def _for_host(
    saved: list[Mapping[str, bytes]], key: str, host: int, hosts: int, growth: float
) -> NDArray[Any]:
    """In a job of another shape, each gets an equal part of what all had, times `growth`."""
    if (len(saved) == hosts and growth == 1) or key == "progress":
        return np.frombuffer(saved[host % len(saved)][key], np.uint8).copy()
    total = np.sum([np.frombuffer(one[key], np.float32) for one in saved], 0)
    return np.asarray(total * (growth / hosts), np.float32).view(np.uint8)


def restore(codec: Codec, state: Mapping[str, Any], ranks: ProcessSet) -> None:
    _check(codec, state, ranks)
    _settle(ranks)
    speakers, users = _speakers(ranks), (*ranks.ranks,)
    host = speakers.index(_basics.rank()) if _basics.rank() in speakers else None
    sides = [True] * (host is not None) + [False] * (host == 0)
    for key in [key for key in codec._tensors if key[0] == users]:
        form = codec._tensors.pop(key)
        for _, place, size in (part for side in sides for part in _parts(codec, ranks, form, side)):
            place.access(Access.DROP, {key[1]: np.empty(size, np.uint8)})
    for name, tensor in state["tensors"].items():
        form = codec._tensors[users, name] = _form_in(tensor)
        growth = ranks.size() / state["ranks"] if form.is_averaged else 1  # The state is of sums.
        for on_host in sides:
            saved, count = (tensor["hosts"], len(speakers)) if on_host else ([tensor["server"]], 1)
            for part, place, _ in _parts(codec, ranks, form, on_host):
                place.access(Access.WRITE, {name: _for_host(saved, part, host or 0, count, growth)})
    if codec._attachment:
        codec._attachment.load(state.get("attached", {}))
    _barriers.barrier(ranks)
