"""The driver's side: places the actors, tells each its role, and collects what they return."""

from __future__ import annotations

import math
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import ray
from ray.exceptions import GetTimeoutError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from .._errors import ConfigError, PeerLostError, UsageError
from .._settings import VARIABLES, read_settings
from ._actors import OF_ANOTHER_JOB, Rank, Server

T = TypeVar("T")

_GRACE = 10.0  # For the rank that caused a failure to report it, after another has noticed.


def _check(name: str, value: object, kind: Any, lowest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not lowest <= value < math.inf:
        number = "whole number" if kind is int else "number"
        raise UsageError(f"{name} must be a {number}, at least {lowest}, not {value!r}.")


class RayExecutor:
    """A job of `num_workers` ranks, which lasts from `start()` to `shutdown()` or a failure.

    Each of `num_servers` spare servers gets a node that has no rank. With `use_gpu`, each rank gets
    `gpus_per_worker` GPUs, or one. As a context manager, it starts and shuts down by itself.
    """

    def __init__(
        self,
        num_workers: int,
        *,
        num_servers: int = 0,
        cpus_per_worker: float = 1,
        cpus_per_server: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: int | None = None,
    ) -> None:
        _check("num_workers", num_workers, int, 1)
        _check("num_servers", num_servers, int, 0)
        _check("cpus_per_worker", cpus_per_worker, int | float, 0)
        _check("cpus_per_server", cpus_per_server, int | float, 0)
        gpus = int(use_gpu) if gpus_per_worker is None else gpus_per_worker
        _check("gpus_per_worker", gpus, int, int(use_gpu))
        if gpus and not use_gpu:
            raise UsageError("gpus_per_worker needs use_gpu=True.")
        if not (gpus or cpus_per_worker):
            raise UsageError("cpus_per_worker must be above 0 for ranks without a GPU.")
        self._size, self._server_count = num_workers, num_servers
        self._cpus, self._gpus, self._server_cpus = cpus_per_worker, gpus, cpus_per_server
        self._group: Any = None
        self._ranks: list[Any] = []
        self._servers: list[Any] = []
        self._patience = 0.0

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, str] | None = None,
    ) -> None:
        """Start all roles, and wait until they have joined.

        Each rank then makes an `executable_cls`, for `execute`. All roles get `extra_env_vars`, and
        this process's settings.
        """
        if self._ranks:
            raise UsageError("This executor has started already.")
        if not ray.is_initialized():
            raise UsageError("Call ray.init() before the executor starts.")
        inherited = set(VARIABLES.values()) - OF_ANOTHER_JOB - {"DMLC_NODE_HOST"}
        variables = {
            name: value
            for name, value in os.environ.items()
            if name in inherited and name[0] != "_"
        }
        variables |= {name: str(value) for name, value in (extra_env_vars or {}).items()}
        if refused := sorted(variables.keys() & OF_ANOTHER_JOB):
            raise UsageError(f"extra_env_vars has {refused[0]}, which is the executor's business.")
        self._patience = read_settings(variables | {"BYTEPS_FORCE_DISTRIBUTED": ""}).start_timeout
        with self._ending_on_failure():
            hosts = self._place_ranks()
            self._place_servers(set(hosts))
            self._join(list(hosts.values()), variables)
            if executable_cls is not None:
                self._on_all(
                    "build", executable_cls, executable_args or (), executable_kwargs or {}
                )

    def run(
        self,
        fn: Callable[..., T],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[T]:
        """What `fn(*args, **kwargs)` returns on each rank, in their order."""
        return self._on_all("call", fn, args or (), kwargs or {})

    def execute(self, fn: Callable[[Any], T]) -> list[T]:
        """What `fn(executable)` returns on each rank, in their order."""
        return self._on_all("execute", fn)

    def shutdown(self) -> None:
        """End the job, and give its resources back. A second call does nothing."""
        try:
            _results([rank.leave.remote() for rank in self._ranks], self._patience)
        finally:
            self._release()

    def __enter__(self) -> RayExecutor:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.shutdown()
        else:
            self._release()

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._release()
            raise

    def _release(self) -> None:
        actors, group = self._ranks + self._servers, self._group
        self._ranks, self._servers, self._group = [], [], None
        for actor in actors:
            ray.kill(actor)
        if group is not None:
            ray.util.remove_placement_group(group)

    def _on_all(self, method: str, function: object, *arguments: object) -> list[Any]:
        if not self._ranks:
            raise UsageError("This executor's job has not started, or has ended. Call start().")
        if not callable(function):
            raise UsageError(f"The ranks need something to call, not {function!r}.")
        calls = [getattr(rank, method).remote(function, *arguments) for rank in self._ranks]
        with self._ending_on_failure():
            return _results(calls, None)

    def _await_placement(self, answers: list[Any], what: str) -> list[Any]:
        try:
            return list(ray.get(answers, timeout=self._patience))
        except GetTimeoutError:
            free = ray.available_resources()
            raise ConfigError(
                f"Ray did not start {what} within BYTEPS_START_TIMEOUT. The cluster has "
                f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs free."
            ) from None

    def _place_ranks(self) -> dict[str, list[list[str]]]:
        """Sorts them by node. Returns the GPUs of each rank of each node."""
        bundle = {"CPU": self._cpus, "GPU": self._gpus}
        self._group = ray.util.placement_group([bundle] * self._size, strategy="PACK")
        actor = ray.remote(num_cpus=self._cpus, num_gpus=self._gpus)(Rank)
        for index in range(self._size):
            strategy = PlacementGroupSchedulingStrategy(self._group, index)
            self._ranks.append(actor.options(scheduling_strategy=strategy).remote())
        what = f"{self._size} ranks with {self._cpus:g} CPUs and {self._gpus} GPUs each"
        places = self._await_placement([rank.locate.remote() for rank in self._ranks], what)
        order = sorted(range(self._size), key=places.__getitem__)
        self._ranks = [self._ranks[index] for index in order]
        hosts: dict[str, list[list[str]]] = {}
        for node, gpus in sorted(places):
            hosts.setdefault(node, []).append(gpus)
        return hosts

    def _place_servers(self, taken: set[str]) -> None:
        """Nodes without GPUs go first, and among them the largest."""
        spare = sorted(
            ("GPU" in node["Resources"], -node["Resources"].get("CPU", 0), node["NodeID"])
            for node in ray.nodes()
            if node["Alive"] and node["NodeID"] not in taken
            if node["Resources"].get("CPU", 0) >= self._server_cpus
        )
        if len(spare) < self._server_count:
            raise ConfigError(
                f"num_servers is {self._server_count}, but only {len(spare)} nodes have no rank "
                f"and at least {self._server_cpus:g} CPUs. A server helps only on a node of its "
                "own, so add nodes or lower num_servers."
            )
        actor = ray.remote(num_cpus=self._server_cpus)(Server)
        for *_, node in spare[: self._server_count]:
            strategy = NodeAffinitySchedulingStrategy(node, soft=False)
            self._servers.append(actor.options(scheduling_strategy=strategy).remote())
        self._await_placement([server.is_up.remote() for server in self._servers], "the servers")

    def _join(self, hosts: list[list[list[str]]], variables: dict[str, str]) -> None:
        variables = variables | {
            "DMLC_NUM_WORKER": str(len(hosts)),
            "DMLC_NUM_SERVER": str(self._server_count),
            "BYTEPS_FORCE_DISTRIBUTED": "1",
            "BYTEPS_JOB_TOKEN": secrets.token_hex(32),
        }
        (found,) = _results([self._ranks[0].start_scheduler.remote(variables)], self._patience)
        variables = found | variables
        serving = [server.serve.remote(variables) for server in self._servers]
        joining: list[Any] = []
        for worker, ranks in enumerate(hosts):
            shared = variables | {"DMLC_WORKER_ID": worker, "BYTEPS_LOCAL_SIZE": len(ranks)}
            if self._gpus:  # So that a rank's first GPU is the one numbered local_rank().
                in_turns = (gpus[turn] for turn in range(self._gpus) for gpus in ranks)
                shared["CUDA_VISIBLE_DEVICES"] = ",".join(in_turns)
            for local_rank in range(len(ranks)):
                own = shared | dict.fromkeys(("BYTEPS_LOCAL_RANK", "LOCAL_RANK"), local_rank)
                own |= {"RANK": len(joining), "WORLD_SIZE": self._size}
                texts = {name: str(value) for name, value in own.items()}
                joining.append(self._ranks[len(joining)].join.remote(texts))
        _results(joining, self._patience + _GRACE, serving)


def _results(calls: list[Any], patience: float | None, watched: Sequence[Any] = ()) -> list[Any]:
    """Raises what caused a failure, rather than the PeerLostError of one who noticed it."""
    results: dict[Any, Any] = {}
    pending, echo = [*calls, *watched], None
    while pending and (echo is not None or len(results) < len(calls)):
        done, pending = ray.wait(pending, timeout=patience if echo is None else _GRACE)
        if not done:
            raise echo or PeerLostError("A rank did not answer within BYTEPS_START_TIMEOUT.")
        try:
            result = ray.get(done[0])
        except PeerLostError as error:  # Ray's wrapper derives from the rank's own class.
            echo = echo or error
        else:
            if done[0] not in watched:
                results[done[0]] = result
    if echo is not None:
        raise echo
    return [results[call] for call in calls]
