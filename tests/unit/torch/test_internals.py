"""The private names of PyTorch that the plugin uses: where they stand, and what they do."""

import ast
import importlib
import re
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from devices import needs_gpu
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.utils.checkpoint import checkpoint

from byteps_like import _torch_autoload
from byteps_like._config import settings
from byteps_like.torch import _backend, _internals

INTERNALS = Path(_internals.__file__)
OTHER_MODULES = [*set(INTERNALS.parent.rglob("*.py")) - {INTERNALS}, Path(_torch_autoload.__file__)]


def nodes_of(*paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def private_names_used(nodes):
    """As attributes, keywords and strings, and in imports from PyTorch."""
    names = set()
    for node in nodes:
        match node:
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.Constant(str(name)):
                names.add(name)
            case ast.Import():
                names.update(part for each in node.names for part in each.name.split("."))
            case ast.ImportFrom(level=0):
                names.update(node.module.split("."), (each.name for each in node.names))
    return set(filter(is_private, names))


def members_defined(nodes):
    """What classes define, and what their methods assign to `self`."""
    names = set()
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name("self"), attr=name, ctx=ast.Store()):
                names.add(name)
            case ast.ClassDef():
                for member in node.body:
                    targets = getattr(member, "targets", [getattr(member, "target", member)])
                    names.update(getattr(t, "id", getattr(t, "name", "")) for t in targets)
    return set(filter(is_private, names))


def test_no_other_module_uses_a_private_name_of_pytorch():
    nodes = nodes_of(*OTHER_MODULES)
    ours = members_defined(nodes)
    ours |= {"_replace", "_asdict"}  # Of named tuples.
    ours |= {"_exit"}  # Of the module os.
    ours |= {"_options", "_wire"}  # Of our codecs.
    ours |= {"_add_gradient", "_look_up", "_stored"}  # Of our tables.
    ours |= {"_plain_class", "_has_value_hook"}  # Of the classes that access hooks make.
    ours |= {
        "_Begun",
        "_Function",
        "_TableLayer",
        "_BYTEPS_DDP_RANK",
        _torch_autoload.GUESSED_MASTER,
    }  # Our other strings.
    assert len(OTHER_MODULES) > 40
    assert private_names_used(nodes) - ours == set()

    optimizer = torch.optim.SGD([torch.ones(1)])
    bases = torch.Tensor, optimizer, nn.BatchNorm1d(1), dist.ProcessGroup, dist.Work
    theirs = {name for base in bases for name in dir(base)} | {_internals.STEP_WAS_CALLED}
    assert ours & theirs == set()


def test_every_name_of_the_module_has_a_test_here():
    tested = set(re.findall(r"_internals\.(\w+)", Path(__file__).read_text()))
    imported = {node.asname or node.name for node in nodes_of(INTERNALS) if type(node) is ast.alias}
    public = {name for name in vars(_internals) if not name.startswith("_")}
    assert public - imported - tested == set()


def test_the_entry_point_repeats_two_constants():
    assert _torch_autoload.BACKEND == _backend.BACKEND
    assert _torch_autoload.GUESSED_MASTER == settings.GUESSED_MASTER


@pytest.fixture
def calls_of(monkeypatch):
    """Wraps a function of PyTorch, and returns the list of its calls."""

    def spy(attribute: _internals.Attribute):
        calls, stock = [], getattr(*attribute)

        def wrapper(*arguments, **keywords):
            calls.append((arguments, keywords))
            return stock(*arguments, **keywords)

        monkeypatch.setattr(*attribute, wrapper)
        return calls

    return spy


@pytest.fixture
def gloo(monkeypatch):
    """A default group of this one process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("sys.excepthook", sys.excepthook)  # PyTorch replaces it.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_nested_containers():
    nested = {"a": [1, (2.0,)]}
    assert _internals.tree_leaves(nested) == _internals.tree_flatten(nested)[0] == [1, 2.0]
    assert _internals.tree_map_only(float, str, nested) == {"a": [1, ("2.0",)]}


def test_views_share_a_base_and_a_count_of_changes_that_misses_data():
    whole = torch.ones(4)
    view, before = whole[:2], _internals.version_of(whole)
    assert _internals.base_of(view) is whole and _internals.base_of(whole) is None
    view.add_(1)
    whole.data.add_(1)
    assert _internals.version_of(whole) == before + 1


def test_subclass_dispatch_can_be_suspended():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise LookupError

    tensor = torch.ones(1).as_subclass(Refusing)
    with pytest.raises(LookupError):
        tensor.sum()
    with _internals.without_subclass_dispatch():
        assert tensor.sum() == 1


def test_autograd_and_autocast_can_be_suspended():
    leaf, half = torch.ones(2, 2, requires_grad=True), torch.ones(1, dtype=torch.half)
    with _internals.without_autograd():
        assert not leaf.add_(1).view(-1).clone().requires_grad
    assert _internals.version_of(leaf) == 0
    with torch.autocast("cpu"), _internals.without_autocast():
        assert (leaf @ leaf).dtype == torch.float32 and torch.cat([half, half]).dtype == torch.half


def test_lists_of_tensors_are_joined_cut_and_copied():
    tensors = [torch.zeros(1, 2), torch.ones(())]
    flat = _internals.flatten(tensors)
    _internals.copy_each(tensors, _internals.unflatten(flat + 1, tensors))
    assert flat.tolist() == [0, 0, 1] and [each.tolist() for each in tensors] == [[[1, 1]], 2]


def test_an_outside_tensor_can_be_updated_inside_a_func_transform():
    outside = torch.zeros(1)

    def function(x):
        with _internals.without_func_transforms():
            outside.add_(1)
        return x.sum()

    torch.func.grad(function)(torch.ones(1))
    assert outside == 1


def test_the_key_of_extra_state():
    class WithExtra(nn.Module):
        def get_extra_state(self):
            return 1

    assert list(WithExtra().state_dict()) == [_internals.EXTRA_STATE_SUFFIX]


def test_the_entries_of_a_sparse_tensor_that_is_not_coalesced():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [part.tolist() for part in _internals.sparse_entries(tensor)] == [[[1, 1]], [2, 3]]


def test_sharded_parameters_are_recognised(gloo):
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    parameter = nn.Parameter(torch.ones(2))
    assert not _internals.is_sharded(parameter)
    assert _internals.is_sharded(distribute_tensor(parameter, init_device_mesh("cpu", (1,))))
    _set_fsdp_flattened(parameter)
    assert _internals.is_sharded(parameter)


def test_the_result_of_a_functional_collective(gloo):
    from torch.distributed._functional_collectives import all_reduce

    result = _internals.awaited_result(all_reduce(torch.ones(1), "sum", gloo))
    assert type(result) is torch.Tensor and result == 1
    assert _internals.awaited_result(result) is None


def test_shared_memory_is_noticed():
    tensor = torch.ones(2)
    alias = tensor.data
    assert _internals.shares_memory(tensor)
    assert _internals.any_shares_memory([torch.ones(1), tensor])
    del alias
    if torch.__version__ >= "2.6":  # Before that, only builds for CUDA can tell.
        assert not _internals.shares_memory(tensor)
        assert not _internals.any_shares_memory([torch.ones(1), tensor])


def test_each_pass_has_a_number_and_ends_after_the_passes_inside_it():
    events, numbers = [], set()

    def in_inner_pass(_):
        numbers.add(_internals.current_pass())
        _internals.at_end_of_pass(lambda: events.append("end"))

    inner, first = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    inner.register_hook(in_inner_pass)
    first.register_hook(lambda _: events.append("first"))
    for _ in range(2):
        checkpoint(lambda x: x * inner, first * 2, use_reentrant=True).backward()
    assert events == ["first", "end"] * 2
    assert len(numbers) == 2 and _internals.current_pass() == _internals.NO_PASS not in numbers


def test_hooks_can_be_listed_and_reordered_and_survive_a_swap():
    parameter, order = nn.Parameter(torch.ones(1)), []
    for register, hooks_of in (
        (parameter.register_hook, _internals.gradient_hooks_of),
        (parameter.register_post_accumulate_grad_hook, _internals.accumulation_hooks_of),
    ):
        first = register(lambda _: order.append(1))
        register(lambda _: order.append(2))
        hooks = hooks_of(parameter)
        hooks[first.id] = hooks.pop(first.id)
    torch.utils.swap_tensors(parameter, nn.Parameter(torch.ones(1)))
    _internals.register_hooks_again(parameter)
    parameter.sum().backward()
    assert order == [2, 1, 2, 1]


def test_the_compiler_shows_its_trace_and_skips_a_marked_function():
    traces = []

    @_internals.not_compiled_lazily
    def is_traced():
        return torch.compiler.is_compiling()

    def backend(graph, _):
        traces.append(_internals.current_trace())
        return graph

    assert torch.compile(lambda x: x + 1 + is_traced(), backend=backend)(torch.ones(1)) == 2
    assert traces and None not in traces and _internals.current_trace() is None


def test_cuda_graphs_are_recorded_by_a_module_that_is_imported_late(monkeypatch):
    monkeypatch.delitem(sys.modules, _internals.CUDA_GRAPHS_MODULE, raising=False)
    assert not _internals.may_replay_cuda_graphs()
    assert importlib.import_module(_internals.CUDA_GRAPHS_MODULE).cudagraphify_impl
    assert _internals.may_replay_cuda_graphs()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_and_torch_func_pass_their_inputs_through_these(calls_of):
    module, tensor = nn.Linear(1, 1), torch.ones(1)
    scripted = calls_of(_internals.script_module_factory())
    by_grad, by_vmap = map(calls_of, _internals.func_input_wrappers())
    torch.jit.script(module)
    torch.func.grad(torch.sum)(tensor)
    torch.vmap(torch.sum)(tensor)
    for calls, given in ((scripted, module), (by_grad, tensor), (by_vmap, tensor)):
        assert any(leaf is given for leaf in _internals.tree_leaves(calls[0][0]))


def test_a_marked_step_runs_hooks_once_and_satisfies_a_scheduler():
    class Wrapped(torch.optim.SGD):
        @_internals.mark_step_as_wrapped
        def step(self):
            vars(self)[_internals.STEP_WAS_CALLED] = True
            super().step()

    torch.optim.SGD([torch.ones(1)])  # PyTorch prepares a class when it makes an instance.
    optimizer, calls = Wrapped([torch.ones(1)]), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step()
        scheduler.step()
    assert calls == [1]


def test_step_hooks_are_seen_and_a_twin_runs_none():
    parameter = nn.Parameter(torch.zeros(1))
    parameter.grad = torch.ones(1)
    optimizer = torch.optim.SGD([parameter], 1, momentum=0.5)
    assert not _internals.has_step_pre_hooks(optimizer)
    with importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(print):
        assert _internals.has_step_pre_hooks(optimizer)
    optimizer.register_step_pre_hook(lambda *_: pytest.fail("the first hook ran"))
    optimizer.register_step_post_hook(lambda *_: pytest.fail("the second hook ran"))
    assert _internals.has_step_pre_hooks(optimizer)
    _internals.twin_without_hooks(optimizer, torch.optim.SGD).step()
    assert parameter == -1 and optimizer.state[parameter]["momentum_buffer"] == 1


def test_a_scaler_can_forget_a_step_that_failed():
    parameter, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([parameter], 1, fused=True)
    scaler.scale(parameter).backward()
    scaler.unscale_(optimizer)
    before = set(vars(optimizer))
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        scaler.step(optimizer)
    assert set(vars(optimizer)) > before
    _internals.forget_unscaling(scaler, [optimizer])
    assert set(vars(optimizer)) == before
    scaler.unscale_(optimizer)  # A second call in one step would raise.


def test_batch_normalisation_asks_its_subclass_to_check_the_batch():
    assert issubclass(nn.BatchNorm1d, _internals.BatchNormBase.__base__)
    with pytest.raises(NotImplementedError) as raised:
        _internals.BatchNormBase(1)(torch.ones(2, 1))
    assert raised.traceback[-1].name == "_check_batch"


def test_what_stock_ddp_calls_and_holds(gloo, calls_of):
    module = nn.Linear(1, 1)
    ddp = nn.parallel.DistributedDataParallel(module)
    forward = calls_of(_internals.DDP_BEFORE_FORWARD)
    backward = calls_of(_internals.REDUCER_BEFORE_BACKWARD)
    work = calls_of(_internals.REDUCER_TAKES_WORK)
    with ddp.join():
        ddp(torch.ones(1)).backward()
    assert forward[0][0][0] is ddp and backward[0][0][0] is ddp.reducer
    assert [isinstance(each, dist.Work) for each in work[0][0]] == [False, True, False]
    assert set(_internals.parameters_of_ddp(ddp)) == set(module.parameters())
    assert [_internals.is_join_enabled(Join([ddp], on)) for on in (True, False)] == [True, False]


def test_a_group_can_be_made_again_under_its_name(gloo, calls_of):
    factory, calls = getattr(*_internals.GROUP_FACTORY), calls_of(_internals.GROUP_FACTORY)
    first = dist.new_group(backend="gloo")
    request = _internals.GroupRequest(factory, *calls[0])
    assert (request.backend, request.options) == ("gloo", None)
    _internals.unregister_group(first)
    second, store = request.make({"cpu": "gloo"}, None, request.tag)
    assert second.group_name == first.group_name
    assert _internals.device_types_of(second) == [torch.device("cpu")]

    mixed = "cpu:gloo,cuda:nccl"
    assert _internals.backends_by_device(mixed) == {"cpu": "gloo", "cuda": "nccl"}
    _internals.record_backend(second, mixed, store)
    assert dist.get_backend(second) == dist.get_backend_config(second) == mixed


def test_timeouts(gloo):
    _internals.set_group_timeout(gloo, timedelta(seconds=7))
    assert gloo._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=7)
    assert hasattr(dist, "set_timeout") or callable(getattr(*_internals.TIMEOUT_SETTER))
    with pytest.raises(TypeError):
        _internals.check_timeout(7)


def test_the_private_members_of_groups_and_works():
    for name in (*_internals.GROUP_MEMBERS, *_internals.PER_DEVICE_METHODS):
        assert hasattr(dist.ProcessGroup, name), name

    @_internals.with_private_names(_internals.WORK_MEMBERS)
    class Receive(dist.Work):
        def source_rank(self):
            return 3

    assert hasattr(dist.Work, "_source_rank") and Receive()._source_rank() == 3


def test_what_pytorch_calls_on_the_gradients_of_a_model():
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(func.__name__)
            return func(*args, **kwargs or {})

    seen, model, scaler = set(), nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), foreach=True)
    scaler.scale(model(torch.ones(1))).backward()
    with Spy():
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.zero_grad(set_to_none=False)
        model.double()
    assert {*_internals.FOREACH_OPERATIONS, _internals.SHALLOW_COPY_TEST} <= seen


def test_only_backward_will_accumulate():
    weight, seen = torch.ones(1, requires_grad=True), []
    for run in (torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, weight)):
        loss = weight * 2
        leaf = loss.grad_fn.next_functions[0][0]
        loss.register_hook(lambda _, leaf=leaf: seen.append(_internals.will_accumulate(leaf)))
        run(loss)
    assert seen == [True, False]


def test_the_factor_of_a_premultiplied_sum():
    assert _internals.premultiplier_of(dist._make_nccl_premul_sum(0.5)) == 0.5


@pytest.mark.skipif(_internals.CPP_KEEPS_WORK, reason="only for PyTorch before 2.7")
def test_the_count_of_references_from_cpp(gloo):
    ddp, work = nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), dist.Work()
    assert _internals.cpp_references_to(work) == 1
    ddp.reducer._set_forward_pass_work_handle(work, True)
    assert _internals.cpp_references_to(work) == 2


def test_only_a_hook_after_the_accumulation_counts_as_accumulating():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_post_accumulate_grad_hook(
        lambda _: seen.append(_internals.is_accumulating_gradient())
    )
    (doubled := 2 * weight).register_hook(
        lambda _: seen.append(_internals.is_accumulating_gradient())
    )
    doubled.backward()
    assert seen == [False, True] and not _internals.is_accumulating_gradient()


def test_an_event_of_the_profiler_lasts_until_its_future_is_done():
    ended = torch.futures.Future()
    with torch.profiler.profile() as profile:
        assert _internals.is_profiling()
        with torch.profiler.record_function("ours") as event:
            _internals.end_event_with(event, ended)
        with torch.profiler.record_function("later"):
            pass
        ended.set_result(None)
    ends = {event.name: event.time_range.end for event in profile.events()}
    assert ends["ours"] >= ends["later"] and not _internals.is_profiling()


def test_a_profiler_that_has_begun_still_looks_up_the_function_that_stops_it(monkeypatch):
    plain_stop, stops = getattr(*_internals.PROFILER_STOP), []
    with torch.autograd.profiler.profile():
        monkeypatch.setattr(*_internals.PROFILER_STOP, lambda: stops.append(1) or plain_stop())
    assert stops == [1] and not _internals.is_profiling()


def test_a_backend_apart_from_all_groups():
    backend = _internals.gloo_backend(dist.HashStore(), 0, 1, timedelta(seconds=60), "127.0.0.1")
    part, whole = torch.arange(3.0), torch.zeros(3)
    _internals.all_gather_single_of(backend)(whole, part).wait()
    _internals.reduce_scatter_single_of(backend)(
        part, 2 * whole, dist.ReduceScatterOptions()
    ).wait()
    assert part.tolist() == [0, 2, 4] and not dist.is_initialized()


def test_a_group_on_nccl_is_noticed(monkeypatch):
    configs = dist.distributed_c10d._world.pg_backend_config
    monkeypatch.setitem(configs, "a group", str(dist.BackendConfig("gloo")))
    assert not _internals.has_nccl_group()
    monkeypatch.setitem(configs, "a group", str(dist.BackendConfig("nccl")))
    assert _internals.has_nccl_group()


@needs_gpu
def test_nccl_apart_from_all_groups():
    backend = _internals.nccl_backend(dist.HashStore(), 0, 1, timedelta(seconds=60))
    part, whole = torch.arange(3.0, device="cuda"), torch.zeros(3, device="cuda")
    _internals.all_gather_single_of(backend)(whole, part).wait()
    assert whole.equal(part)
    backend.abort()


def test_a_compilation_is_noticed():
    seen = []

    def backend(graph, _inputs):
        seen.append(_internals.current_compilation())
        return graph

    torch.compile(lambda values: values + 1, backend=backend)(torch.ones(1))
    assert seen[0] is not None and _internals.current_compilation() is None
