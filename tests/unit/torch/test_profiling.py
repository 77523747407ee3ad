"""The events that operations get in PyTorch's profiler."""

from types import SimpleNamespace

import pytest
import torch

from byteps_like._ops.operations import Call, Kind
from byteps_like.torch import _internals, _profiling


@pytest.fixture(autouse=True)
def restore_the_profiler(monkeypatch):
    monkeypatch.setattr(*_internals.PROFILER_STOP, getattr(*_internals.PROFILER_STOP))


def test_every_kind_of_operation_has_an_event_of_its_own():
    events, kinds = _profiling._OpenEvents(), Kind.__members__.values()
    with torch.profiler.profile() as profile:
        for kind in kinds:
            events.begin(SimpleNamespace(call=Call(kind), when_ended=lambda end: end()))
    names = {event.name for event in profile.events() if event.name.startswith("byteps:")}
    assert len(names) == len(kinds) and "byteps:broadcast" in names


@pytest.mark.parametrize("profiler", [torch.profiler.profile, torch.autograd.profiler.profile])
def test_even_the_first_profiler_ends_the_open_events_before_it_frees_them(profiler, monkeypatch):
    owner, name = _internals.PROFILER_STOP
    plain_stop, plain_end_event_with = getattr(owner, name), _internals.end_event_with
    futures, callbacks, done_at_the_stop = [], [], []

    def stop():
        done_at_the_stop.extend(future.done() for future in futures)
        return plain_stop()

    def end_event_with(event, future):
        futures.append(future)
        plain_end_event_with(event, future)

    monkeypatch.setattr(owner, name, stop)
    monkeypatch.setattr(_internals, "end_event_with", end_event_with)
    operation = SimpleNamespace(call=Call(Kind.ALLREDUCE), when_ended=callbacks.append)
    with profiler() as profile:
        _profiling._OpenEvents().begin(operation)
    assert done_at_the_stop == [True]
    (operation_ends,) = callbacks
    operation_ends()
    assert [average.key for average in profile.key_averages()].count("byteps:all_reduce") == 1
