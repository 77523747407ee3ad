"""Compressors and the states of trainers. See samples.py."""

import mxnet as mx
import samples

import byteps_like.mxnet as bps

OPTIONS = {"learning_rate": 1, "momentum": 0.5, "wd": 0.25}
# With these and OPTIONS, the compressor's state includes a momentum of the weight decay.
ONEBIT = {"compressor": "onebit", "scaling": True, "ef": "vanilla", "momentum": "nesterov"}


def parameters_with(weights):
    parameters = []
    for i, weight in enumerate(weights):
        parameters.append(mx.gluon.Parameter(f"w{i}", shape=weight.shape))
        parameters[-1].initialize(mx.init.Constant(mx.nd.array(weight)))
    return parameters


def stepper(parameters, trainer):
    def take_step(step):
        trainer.set_learning_rate(samples.rate(step))
        pairs = zip(parameters, samples.gradients(step), strict=True)
        with mx.autograd.record():
            losses = [weight.data() * mx.nd.array(gradient) for weight, gradient in pairs]
        mx.autograd.backward(losses)
        trainer.step(1)
        return [weight.data().asnumpy() for weight in parameters]

    return take_step


def start(compression, weights):
    parameters = parameters_with(weights)
    return stepper(parameters, bps.DistributedTrainer(parameters, "sgd", compression=compression))


def trainer(parameters):
    return bps.DistributedTrainer(parameters, "sgd", OPTIONS)


def onebit(parameters):
    return bps.DistributedTrainer(parameters, "sgd", OPTIONS, compression_params=ONEBIT)


def optimizer(parameters):
    return mx.gluon.Trainer(parameters, bps.DistributedOptimizer(mx.optimizer.SGD(**OPTIONS)))


def write(folder):
    samples.write_compressors(folder / "mxnet-compressors.pickle", bps.Compression, start)
    for make in (trainer, onebit, optimizer):
        parameters = parameters_with([0 * one for one in samples.gradients(0)])
        take_step = stepper(parameters, made := make(parameters))
        *_, weights = map(take_step, samples.FIRST_STEPS)
        state = made.compression.state_dict() if make is onebit else None
        if bps.rank() == 0:
            made.save_states(str(folder / f"mxnet-{make.__name__}.states"))
        *_, later = map(take_step, samples.LATER_STEPS)
        samples.store(folder / f"mxnet-{make.__name__}.pickle", (weights, state, later))


def resume(folder):
    samples.resume_compressors(folder / "mxnet-compressors.pickle", bps.Compression, start)
    for make in (trainer, onebit, optimizer):
        weights, state, expected = samples.load(folder / f"mxnet-{make.__name__}.pickle")
        parameters = parameters_with(weights)
        take_step = stepper(parameters, made := make(parameters))
        made.load_states(str(folder / f"mxnet-{make.__name__}.states"))
        if make is onebit:
            assert state["attached"]
            made.compression.load_state_dict(state)
        *_, later = map(take_step, samples.LATER_STEPS)
        samples.check(later, expected, make.__name__)


if __name__ == "__main__":
    samples.main(write, resume)
