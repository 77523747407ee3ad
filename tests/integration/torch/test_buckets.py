"""Small gradients and buffers travel together, cost few calls, and change no result."""

import itertools
import json
import sys
from contextlib import suppress
from unittest import mock

import jobs
import loops
import pytest
import torch
from loops import RANKS, clip, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import byteps_like
import byteps_like.torch as bps
from byteps_like._ops import operations
from byteps_like.torch._grad_sync import backward_hooks


def layers(count, width=8):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


class Steps:
    """Each public method is one kind of step, on a rank or in the plain process."""

    def __init__(self, setting):
        self._setting = setting
        self._model, self._optimizer = setting.start(lambda: layers(3))
        self._batches = setting.whole_batches(10**6)

    def _loss(self, batch, part=slice(None)):
        return self._model[part](batch).tanh().square().mean()

    def _pass(self, loss=None, ranks=range(RANKS)):
        self._setting.backward_on(ranks, loss or self._loss, next(self._batches))

    def _shard(self):
        return next(self._batches).chunk(RANKS if self._setting.distributed else 1)[
            self._setting.rank
        ]

    def _step(self):
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _fail(self):
        hidden = self._model[0](self._shard())
        hidden.register_hook(lambda _: 1 / 0)
        with suppress(ZeroDivisionError):
            self._loss(hidden, slice(1, None)).backward()

    def usual(self):
        self._pass()
        self._step()

    def clipped(self):
        self._pass()
        clip(self._model)
        self._step()

    def synchronized(self):
        self._pass()
        for _ in range(2):
            if self._setting.distributed:
                self._optimizer.synchronize()
            clip(self._model)
        self._step()

    def two_passes(self):
        self._pass()
        self.clipped()

    def two_passes_as_announced(self):
        announce = getattr(self._optimizer, "set_backward_passes_per_step", int)
        announce(2)
        self.two_passes()
        announce(1)

    def skipped(self):
        self._pass()
        self._model.zero_grad()

    def without_a_pass(self):
        self._step()

    def not_cleared(self):
        self._pass()
        self._optimizer.step()

    def zeroed_in_place(self):
        self.not_cleared()
        self._optimizer.zero_grad(set_to_none=False)

    def with_a_layer_left_out(self):
        self._pass(lambda batch: self._loss(batch, slice(2)))
        self._step()

    def with_a_layer_that_one_rank_leaves_out(self):
        first, *others = next(self._batches).chunk(RANKS)
        losses = [self._loss(first, slice(2)), *map(self._loss, others)]
        (
            losses[self._setting.rank] if self._setting.distributed else sum(losses) / RANKS
        ).backward()
        self._step()

    def with_an_empty_batch(self):
        self._optimizer.zero_grad()
        self._pass(ranks=[0, 1])
        clip(self._model)
        self._step()

    def with_one_more_pass_on_one_rank(self):
        self._pass()
        self._pass(ranks=[1])
        self._step()

    def failed_and_dropped(self):
        self._fail()
        self._optimizer.zero_grad()

    def failed_and_dropped_unnoticed(self):
        self._fail()
        self._model.zero_grad()

    def failed_and_kept(self):
        self._fail()
        self.clipped()

    def made_by_hand(self):
        self._optimizer.zero_grad()
        parameters = list(self._model.parameters())
        gradients = torch.autograd.grad(self._loss(self._shard()), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        clip(self._model)
        self._step()

    def with_gradients_replaced(self):
        self._pass()
        self._model[0].bias.grad = self._model[0].bias.grad / 2
        self._model[1].bias.grad = None
        self._step()

    def with_values_of_each_ranks_own(self):
        self._pass()
        self._model[1].bias.grad += self._setting.rank if self._setting.distributed else 1
        self._step()

    def with_a_hook(self):
        def hook(parameter):
            parameter.grad.clamp_(-0.01, 0.01)

        with self._model[1].weight.register_post_accumulate_grad_hook(hook):
            self.usual()

    def in_two_checkpoints(self):
        def loss(batch):
            batch = batch.clone().requires_grad_()
            for _ in range(2):
                batch = checkpoint(self._model, batch, use_reentrant=True).tanh()
            return batch.square().mean()

        self._pass(loss)
        self._step()

    def with_a_gradient_that_the_script_holds(self):
        self._optimizer.zero_grad()
        given = self._shard().mean(0).view(2, 4)
        before, biases = given.clone(), [layer.bias.view(2, 4) for layer in self._model[1:]]
        rest = self._loss(self._shard(), slice(1)) + sum(m.weight.sum() for m in self._model[1:])
        torch.autograd.backward([*biases, rest], [given, given, None])
        assert given.equal(before)
        self._step()

    def after_a_conversion(self):
        with mock.patch.object(torch.__future__, "_swap_module_params_on_conversion", True):
            self._model.float().double()
        self.usual()


KINDS = [name for name in vars(Steps) if not name.startswith("_")]


def every_kind_of_step(setting):
    """Each kind comes after usual steps, which make a cohort, and before another kind."""
    steps = Steps(setting)
    for kind, following in itertools.pairwise([*KINDS, "usual"]):
        for name in ("usual", "usual", "usual", kind, following):
            getattr(steps, name)()


def with_and_without_cohorts(loop):
    states = [loops.state_after(loop, True, "cpu")]
    with mock.patch.object(backward_hooks, "may_join", lambda _: False):
        states.append(loops.state_after(loop, True, "cpu"))
    return states


def cost_of(step):
    """The operations, and the calls of our Python functions, in a step that follows two others."""
    step(), step()
    calls, before = [], operations.started()
    package = byteps_like.__path__[0]
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    step()
    sys.setprofile(None)
    own = [code for code in calls if code.co_filename.startswith(package)]
    return operations.started() - before, len(own)


def trainer(way, model, passes=1, **options):
    """Returns a function that takes one step."""
    optimizer, inputs = sgd(model.parameters()), torch.randn(4, model[0].in_features) + bps.rank()
    if way == "module":
        model = bps.parallel.DistributedDataParallel(model)
    elif way == "crossing":
        bps.CrossBarrier(model, optimizer, **options)
    else:
        bps.DistributedOptimizer(
            optimizer, model.named_parameters(), backward_passes_per_step=passes, **options
        )

    def step():
        optimizer.zero_grad()
        for _ in range(passes):
            model(inputs).square().mean().backward()
        if way != "crossing":
            clip(model)
        optimizer.step()

    return step


def costs():
    """For each way, the operations of a step, and the calls that one more parameter adds."""
    found = {}
    for way, passes in (("optimizer", 1), ("module", 1), ("crossing", 1), ("accumulating", 2)):
        (_, few), (started, many) = (cost_of(trainer(way, layers(n), passes)) for n in (10, 60))
        found[way] = started, (many - few) / 100
    return found


def operations_of_other_models():
    found = {
        "in float16": cost_of(trainer("optimizer", layers(9), compression=bps.Compression.fp16))
    }
    found["large"] = cost_of(trainer("optimizer", layers(3, 300)))
    found["2 MiB of small ones"] = cost_of(trainer("optimizer", layers(12, 200)))
    norms = nn.Sequential(nn.Linear(2, 2), *(nn.BatchNorm1d(2) for _ in range(20)))
    found["with buffers"] = cost_of(trainer("module", norms))
    with mock.patch.object(backward_hooks, "may_join", lambda _: bps.rank() == 0):
        found["with cohorts on one rank"] = cost_of(trainer("optimizer", layers(9)))
    return {name: started for name, (started, _) in found.items()}


def a_full_bucket_leaves_during_the_pass():
    model, started = layers(12, 200), []
    optimizer = bps.DistributedOptimizer(sgd(model.parameters()))
    for _ in range(3):
        optimizer.zero_grad()
        hidden, before = model[0](torch.ones(200)), operations.started()
        hidden.register_hook(lambda _, before=before: started.append(operations.started() - before))
        model[1:](hidden).sum().backward()
        optimizer.step()
    assert started == [1, 1, 1]


def a_cohort_hides_no_misuse():
    def warmed_up():
        steps = Steps(loops.Setting(True, "cpu", False))
        steps.usual(), steps.usual()
        return steps

    steps = warmed_up()
    steps._fail()
    clip(steps._model)
    with pytest.raises(byteps_like.UsageError, match="changed before it had been averaged"):
        steps._optimizer.step()
    steps._optimizer.zero_grad()

    steps = warmed_up()
    steps._pass()
    steps._model[0].bias.grad.add_(bps.rank()).clamp_(max=1)
    with pytest.raises(byteps_like.MismatchError, match="clip after that"):
        steps._optimizer.step()
    steps._optimizer.zero_grad()

    steps = warmed_up()
    with pytest.raises(byteps_like.MismatchError, match=r"synchronize\(\) before you clip"):
        for _ in range(1 + (bps.rank() == 0)):
            steps._pass()
        steps._model[0].bias.grad.mul_(0.5)
        steps._optimizer.step()
    steps._optimizer.zero_grad()
    bps.barrier()


def an_average_overwrites_no_edit_after_a_failed_pass():
    model = layers(12, 200)
    optimizer = bps.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    hidden = model[0](torch.ones(200))
    hidden.register_hook(lambda _: 1 / 0)
    with suppress(ZeroDivisionError):
        model[1:](hidden).sum().backward()
    bps.allreduce(torch.zeros(1 << 20))  # The full bucket has left before, so it has matched now.
    model[-1].weight.grad.data.clamp_(max=0)
    with pytest.raises(byteps_like.UsageError, match="changed before it had been averaged"):
        optimizer.step()
    optimizer.zero_grad()


def a_compressor_reads_the_loss_scale_once_in_a_pass():
    model, scaler = layers(5), torch.amp.GradScaler("cpu")
    optimizer = bps.DistributedOptimizer(sgd(model.parameters()), None, bps.Compression.onebit())
    with mock.patch.object(scaler, "get_scale", wraps=scaler.get_scale) as get_scale:
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(8)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert get_scale.call_count == 2  # The optimizer meets the scaler in the first step.


def buffers_of_every_kind():
    own, model = float(bps.rank()), nn.Linear(1, 1)
    wrapped = bps.parallel.DistributedDataParallel(model)
    with torch.inference_mode():
        made_in_inference = torch.full((2,), own)
    buffers = [torch.full(shape, own) for shape in ((), (3,), (0, 2), (100_000,))]
    buffers += [torch.tensor(own).expand(2, 2), torch.full((2, 3), own).t(), made_in_inference]
    buffers += [
        torch.tensor([own]).to(dtype) for dtype in (torch.bool, torch.half, torch.cfloat) * 2
    ]
    for index, buffer in enumerate(buffers):
        model.register_buffer(f"buffer{index}", buffer)
    with torch.autocast("cpu"):
        wrapped(torch.ones(1))
    assert not any(buffer.any() for buffer in buffers)

    for name in ("a", "b") if bps.rank() else ("b", "a"):
        model.register_buffer(name, torch.full((3,), float(name == "a")))
    wrapped(torch.ones(1))
    assert model.a.all() and not model.b.any()

    model.a, model.b = (torch.zeros(length) for length in ((3, 5) if bps.rank() else (5, 3)))
    with pytest.raises(byteps_like.MismatchError, match="names and shapes of the buffers"):
        wrapped(torch.ones(1))


def names_in_a_timeline(trace):
    """Only rank 0 records. The names of 600 parameters are too long for one operation."""
    model = layers(300, 2)
    step = trainer("optimizer", model)
    if bps.rank() == 0:
        bps.start_timeline(trace)
    started, _ = cost_of(lambda: (step(), step()))
    if bps.rank() == 0:
        bps.stop_timeline()
    return started // 2


def everything(trace):
    a_full_bucket_leaves_during_the_pass()
    an_average_overwrites_no_edit_after_a_failed_pass()
    a_cohort_hides_no_misuse()
    a_compressor_reads_the_loss_scale_once_in_a_pass()
    buffers_of_every_kind()
    return {
        "states": with_and_without_cohorts(every_kind_of_step),
        "costs": costs(),
        "operations": operations_of_other_models(),
        "operations while recording": names_in_a_timeline(trace),
    }


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("buckets") / "trace.json"


@pytest.fixture(scope="module")
def results(trace):
    return jobs.run(everything, trace, ranks=RANKS)


def test_no_kind_of_step_notices_a_cohort(results):
    first, *others = (state for rank in results for state in rank["states"])
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    torch.testing.assert_close(first, loops.state_after(every_kind_of_step, False, "cpu"))


@pytest.mark.parametrize(
    ("way", "syncs", "calls"),
    [("optimizer", 2, 3), ("module", 1, 3), ("crossing", 1, 65), ("accumulating", 2, 90)],
)
def test_a_step_takes_one_sum_and_few_calls_for_each_parameter(results, way, syncs, calls):
    for rank in results:
        started, calls_for_each = rank["costs"][way]
        assert started == 1 + syncs and calls_for_each <= calls


def test_the_operations_of_other_models(results):
    assert results[0]["operations"] == {
        "in float16": 1 + 2,
        "large": 3 + 1 + 2,  # The weights, a bucket of biases, and two syncs.
        "2 MiB of small ones": 2 + 2,
        "with buffers": 1 + 1 + 1,  # All buffers are one call, with a tensor for each type.
        "with cohorts on one rank": 1 + 2,
    }


def test_a_timeline_names_every_parameter_of_a_bucket(results, trace):
    operations_in_a_step = results[0]["operations while recording"]
    assert operations_in_a_step == 4 + 2
    events = json.loads(trace.read_text())["traceEvents"]
    lists = [event["name"].split(", ") for event in events if event.get("cat") == "tensors"]
    listed = {name.partition(".")[2] for names in lists if len(names) > 3 for name in names}
    assert listed == dict(layers(300, 2).named_parameters()).keys()
