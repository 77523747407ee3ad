"""The driver's side: places the actors, tells each its role, and collects what they return."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import ray
from ray.exceptions import GetTimeoutError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from .._config.settings import VARIABLES, read_settings
from .._config.token import new_token
from .._errors import ConfigError, PeerLostError, UsageError
from ._actors import JOB_VARIABLES, Rank, Server

T = TypeVar("T")

# Seconds for the rank that has caused a failure to report it, after another rank has noticed.
_GRACE = 10.0


def _check(name: str, value: object, kind: Any, lowest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not lowest <= value < math.inf:
        number = "whole number" if kind is int else "number"
        raise UsageError(f"{name} must be a {number}, at least {lowest}, not {value!r}.")


class RayExecutor:
    """A job whose ranks are Ray actors. It lasts from `start()` to `shutdown()` or a failure.

    As a context manager, it starts and shuts down by itself:

        with RayExecutor(num_workers=4, num_servers=2) as executor:
            losses = executor.run(train, args=[config])

    Args:
        num_workers: The number of ranks. Ray packs them onto as few nodes as it can.
        num_servers: The number of spare servers. Each needs a node that has no rank.
        cpus_per_worker: The CPUs that Ray reserves for each rank.
        cpus_per_server: The CPUs that Ray reserves for each server.
        use_gpu: Whether the ranks get GPUs.
        gpus_per_worker: The GPUs of each rank. With `use_gpu`, the default is 1.

    Raises:
        UsageError: A number is out of range, or `gpus_per_worker` is given without `use_gpu`.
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
        self._timeout = 0.0

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, str] | None = None,
    ) -> None:
        """Start all roles, and wait until they have entered the job.

        All roles inherit this process's settings of byteps_like, and libfabric's `FI_*`.

        Args:
            executable_cls: If given, each rank makes one instance of it, which `execute` then uses.
            executable_args: The positional arguments for that instance.
            executable_kwargs: Its keyword arguments.
            extra_env_vars: Further environment variables for all roles.

        Raises:
            UsageError: The executor has started already, `ray.init()` has not been called, or
                `extra_env_vars` has a variable that the executor sets itself.
            ConfigError: The cluster lacks the resources or the nodes.
            PeerLostError: A role did not answer within `BYTEPS_START_TIMEOUT`.
        """
        if self._ranks:
            raise UsageError("This executor has started already.")
        if not ray.is_initialized():
            raise UsageError("Call ray.init() before the executor starts.")
        inherited = set(VARIABLES.values()) - JOB_VARIABLES - {"DMLC_NODE_HOST"}
        variables = {
            name: value
            for name, value in os.environ.items()
            if (name in inherited and name[0] != "_") or name.startswith("FI_")
        }
        variables |= {name: str(value) for name, value in (extra_env_vars or {}).items()}
        if refused := sorted(variables.keys() & JOB_VARIABLES):
            raise UsageError(f"extra_env_vars has {refused[0]}, which the executor sets itself.")
        self._timeout = read_settings(variables | {"BYTEPS_FORCE_DISTRIBUTED": ""}).start_timeout
        with self._ending_on_failure():
            hosts = self._place_ranks()
            self._place_servers(set(hosts))
            self._enter_job(list(hosts.values()), variables)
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
        """Call `fn(*args, **kwargs)` on every rank.

        If it raises on any rank, the job ends, and that exception is raised here.

        Args:
            fn: A function that Ray can pickle.
            args: Its positional arguments.
            kwargs: Its keyword arguments.

        Returns:
            The results, in the order of the ranks.

        Raises:
            UsageError: The job is not running, or `fn` cannot be called.
        """
        return self._on_all("call", fn, args or (), kwargs or {})

    def execute(self, fn: Callable[[Any], T]) -> list[T]:
        """Call `fn` on every rank, with that rank's instance of `executable_cls`.

        If it raises on any rank, the job ends, and that exception is raised here.

        Args:
            fn: A function of one argument. That is None if `start` was given no class.

        Returns:
            The results, in the order of the ranks.

        Raises:
            UsageError: The job is not running, or `fn` cannot be called.
        """
        return self._on_all("execute", fn)

    def shutdown(self) -> None:
        """End the job, and give its resources back to Ray. A second call does nothing.

        Raises:
            Error: The job has failed. The resources are given back all the same.
        """
        try:
            _results([rank.leave.remote() for rank in self._ranks], self._timeout)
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
            return list(ray.get(answers, timeout=self._timeout))
        except GetTimeoutError:
            free = ray.available_resources()
            raise ConfigError(
                f"Ray did not start {what} within BYTEPS_START_TIMEOUT. The cluster has "
                f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs free."
            ) from None

    def _place_ranks(self) -> dict[str, list[list[str]]]:
        """Start the ranks' actors, sorted by node. Return each node's list of its ranks' GPUs."""
        bundle = {"CPU": self._cpus, "GPU": self._gpus}
        self._group = ray.util.placement_group([bundle] * self._size, strategy="PACK")
        actor = ray.remote(num_cpus=self._cpus, num_gpus=self._gpus)(Rank)
        for index in range(self._size):
            strategy = PlacementGroupSchedulingStrategy(self._group, index)
            self._ranks.append(actor.options(scheduling_strategy=strategy).remote())
        what = f"{self._size} ranks with {self._cpus:g} CPUs and {self._gpus} GPUs each"
        placements = self._await_placement([rank.locate.remote() for rank in self._ranks], what)
        order = sorted(range(self._size), key=placements.__getitem__)
        self._ranks = [self._ranks[index] for index in order]
        hosts: dict[str, list[list[str]]] = {}
        for node, gpus in sorted(placements):
            hosts.setdefault(node, []).append(gpus)
        return hosts

    def _place_servers(self, taken: set[str]) -> None:
        """Start the servers' actors. Nodes without GPUs go first, and among those the largest."""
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

    def _enter_job(self, hosts: list[list[list[str]]], variables: dict[str, str]) -> None:
        """Start the scheduler, tell each role its variables, and wait until the job runs."""
        variables = variables | {
            "DMLC_NUM_WORKER": str(len(hosts)),
            "DMLC_NUM_SERVER": str(self._server_count),
            "BYTEPS_FORCE_DISTRIBUTED": "1",
            "BYTEPS_JOB_TOKEN": new_token(),
        }
        (found,) = _results([self._ranks[0].start_scheduler.remote(variables)], self._timeout)
        variables = found | variables
        serving = [server.serve.remote(variables) for server in self._servers]
        entering: list[Any] = []
        for worker, ranks in enumerate(hosts):
            shared = variables | {"DMLC_WORKER_ID": worker, "BYTEPS_LOCAL_SIZE": len(ranks)}
            if self._gpus:  # So that a rank's first GPU is the one numbered local_rank().
                in_turns = (gpus[turn] for turn in range(self._gpus) for gpus in ranks)
                shared["CUDA_VISIBLE_DEVICES"] = ",".join(in_turns)
            for local_rank in range(len(ranks)):
                own = shared | dict.fromkeys(("BYTEPS_LOCAL_RANK", "LOCAL_RANK"), local_rank)
                own |= {"RANK": len(entering), "WORLD_SIZE": self._size}
                texts = {name: str(value) for name, value in own.items()}
                entering.append(self._ranks[len(entering)].enter.remote(texts))
        _results(entering, self._timeout + _GRACE, serving)


def _results(calls: list[Any], timeout: float | None, watched: Sequence[Any] = ()) -> list[Any]:
    """Return the calls' results, or raise the cause of a failure, also of a `watched` call.

    A PeerLostError is secondary: its rank has only noticed the failure. So it is raised only if no
    other error follows.
    """
    results: dict[Any, Any] = {}
    pending, secondary = [*calls, *watched], None
    while pending and (secondary is not None or len(results) < len(calls)):
        done, pending = ray.wait(pending, timeout=timeout if secondary is None else _GRACE)
        if not done:
            raise secondary or PeerLostError("A rank did not answer within BYTEPS_START_TIMEOUT.")
        try:
            result = ray.get(done[0])
        except PeerLostError as error:  # Ray's wrapper derives from the rank's own class.
            secondary = secondary or error
        else:
            if done[0] not in watched:
                results[done[0]] = result
    if secondary is not None:
        raise secondary
    return [results[call] for call in calls]
