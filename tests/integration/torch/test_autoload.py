"""The entry point, which runs in every `import torch` of the environment."""

import json
import sys

import jobs
import pytest

SLURM = {
    "SLURM_JOB_ID": 7,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 1,
    "SLURM_STEP_NUM_NODES": 1,
    "SLURM_STEP_TASKS_PER_NODE": 1,
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_NODEID": 0,
    "SLURM_PROCID": 0,
    "SLURM_LOCALID": 0,
}


def run(code, variables=None):
    variables = {"GLOO_SOCKET_IFNAME": "lo"} | (variables or {})
    with jobs.Process([sys.executable, "-c", code], variables) as process:
        return process.succeed().splitlines()[-1]


UNRELATED = """
import inspect, json, sys, types
import torch.distributed as dist

def origin(function):
    return function.__code__.co_filename, function.__code__.co_firstlineno

inspect.getmembers(dist.Backend)
for name in dist.Backend.backend_list:
    dist.Backend.backend_type_map[name]
    assert name == "undefined" or dist.Backend.backend_capability[name]
    assert getattr(dist.Backend, name.upper()) == name

seen = {"parsed": [dist.Backend("GLOO"), dist.Backend(name="cpu:not_byteps")]}
seen["plugins"] = list(dist.Backend._plugins)
try:
    dist.init_process_group("gloo")
except ValueError as error:
    seen["without variables"] = str(error)
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
seen["backend"] = dist.group.WORLD.name()
rendezvous = sys.modules["torch.distributed.rendezvous"]
for scope in (vars(dist), vars(dist.distributed_c10d), vars(rendezvous)):
    functions = {n: f for n, f in scope.items() if isinstance(f, types.FunctionType)}
    seen[scope["__name__"]] = {name: origin(function) for name, function in functions.items()}
seen["handlers"] = {name: origin(each) for name, each in rendezvous._rendezvous_handlers.items()}
ours = sorted(name for name in sys.modules if name.startswith("byteps_like"))
ours = [name for name in ours if hasattr(sys.modules[name], "__file__")]  # Not names for pickles.
print(json.dumps([seen, ours, dist.is_backend_available("byteps")]))
"""


@pytest.fixture(scope="module")
def stock_behaviour():
    seen, ours, _ = json.loads(run(UNRELATED, {"TORCH_DEVICE_BACKEND_AUTOLOAD": 0}))
    assert ours == [] and "RANK" in seen["without variables"]
    return seen


@pytest.mark.parametrize("variables", [{}, SLURM | {"OMPI_COMM_WORLD_SIZE": 1}])
def test_an_unrelated_program_gets_stock_pytorch(stock_behaviour, variables):
    seen, ours, is_available = json.loads(run(UNRELATED, variables))
    assert seen == stock_behaviour
    loaded = "_errors", "_pickled_names", "_torch_autoload"
    assert ours == ["byteps_like", *(f"byteps_like.{name}" for name in loaded)]
    assert is_available


# PyTorch ends its own import with `_import_device_backends()`. Here that runs after the damage.
WITHOUT_NAMES = """
import inspect, os, sys
import torch, torch.distributed as dist

def strip(scope, is_unwanted):
    for name in [name for name in vars(scope) if is_unwanted(name)]:
        delattr(scope, name)

os.environ["_BYTEPS_GUESSED_MASTER"] = "127.0.0.1:1"
for module in (dist.distributed_c10d, sys.modules["torch.distributed.rendezvous"]):
    strip(module, lambda name: name.startswith("_") and not name.startswith("__"))
del torch._C._current_graph_task_id
torch._import_device_backends()
assert "byteps" in dist.Backend.backend_list

assert dist.Backend("gloo") == "gloo"
try:
    dist.Backend("byteps")
except AttributeError as error:
    cause = error

for name in ("rendezvous", "Backend", "is_available"):
    if hasattr(dist, "Backend"):
        dist.Backend.backend_list = []
    delattr(dist, name)
    torch._import_device_backends()
print(cause)
"""


def test_torch_imports_whatever_names_it_has_lost_and_only_the_backend_fails():
    assert "has no attribute" in run(WITHOUT_NAMES, {"TORCH_DEVICE_BACKEND_AUTOLOAD": 0})


ASKS_FOR_THE_BACKEND = """
import inspect, os
import torch, torch.distributed as dist
from torch.distributed import init_process_group, monitored_barrier

signature = inspect.signature(monitored_barrier)
init_process_group(os.environ["BACKEND"])
monitored_barrier()
assert inspect.signature(monitored_barrier) == signature
dist.all_reduce(torch.ones(1))
print(type(dist.group.WORLD).__name__, dist.get_backend(), os.environ["RANK"])
"""


@pytest.mark.parametrize(
    ("backend", "group"), [("byteps", "Group"), ("cpu:gloo,cuda:byteps", "MixedGroup")]
)
def test_a_script_under_srun_needs_only_the_backends_name(backend, group):
    assert run(ASKS_FOR_THE_BACKEND, SLURM | {"BACKEND": backend}) == f"{group} {backend} 0"
