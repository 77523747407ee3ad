"""The sections on TensorFlow, Keras, JAX and MXNet."""

import sys

import contestants
from contestants import MLP, Work
from jobs import MXNET_PYTHON
from netlab import Cluster
from report import Comparisons, Table, time_text

PLUGINS = (
    ("TensorFlow", "rank_tensorflow.py", sys.executable),
    ("MXNet", "rank_mxnet.py", MXNET_PYTHON),
)


def _steps(script):
    """Those of the 35 MB MLP."""
    return Work(4, (MLP,), (9,), task="steps", script=script)


def tensorflow(options):
    """At 500 Mbit/s, with n=k=4."""
    table, work = Comparisons(), _steps("rank_tensorflow.py")
    with Cluster(8, 500) as lab:
        ours, label = contestants.ours(lab, work, 4), "Step of a 35 MB MLP"
        strategy = contestants.multi_worker(lab, work)
        table.compare(label, ours, "`MultiWorkerMirroredStrategy`", strategy, 1.35)
        horovod = contestants.horovod(lab, work, options.horovod_tensorflow)
        table.compare(label, ours, "Horovod", horovod, 1.35)
    return table


def plugins(options):
    headings = "Framework", "Exchange alone, ms", "Computing alone, ms", "Step, ms"
    table = Table(*headings, "Above their sum", "Target", "Added on one rank", "Target")
    with Cluster(8, 500) as lab:
        (exchange,) = contestants.ours(lab, Work(4, (MLP,), (9,), task="exchanges"), 4)
        for name, script, python in PLUGINS:
            (computing,), (step,) = (
                contestants.ours(lab, _steps(script), 4, library, python)
                for library in ("unwrapped", "ours")
            )
            above = step.median / (exchange.median + computing.median) - 1
            alone = Work(1, (MLP,), (200,), task="overhead", script=script)
            added = contestants.ours(lab, alone, python=python)[0].median - 1
            table.add(
                name,
                *map(time_text, (exchange, computing, step)),
                *(f"{above:.1%}", table.judge("10%", above <= 0.1)),
                *(f"{added:.1%}", table.judge("5%", added < 0.05)),
            )
    return table


def keras_and_jax(options):
    """At 500 Mbit/s, with n=k=4."""
    headings = "Step of a 35 MB MLP", "Exchange alone, ms", "Computing alone, ms", "Step, ms"
    table = Table(*headings, "Above their sum", "Target")
    with Cluster(8, 500) as lab:
        (exchange,) = contestants.ours(lab, Work(4, (MLP,), (9,), task="exchanges"), 4)
        for label, script, backend, jit_compile in (
            ("Keras on TensorFlow", "rank_keras.py", "tensorflow", False),
            ("Keras on TensorFlow with XLA", "rank_keras.py", "tensorflow", True),
            ("Keras on PyTorch", "rank_keras.py", "torch", False),
            ("Keras on JAX", "rank_keras.py", "jax", True),
            ("JAX with optax", "rank_jax.py", None, True),
        ):
            work = Work(4, (MLP,), (15,), task="steps", warm_up=3, script=script)
            settings = {"variables": {"KERAS_BACKEND": backend}, "jit_compile": jit_compile}
            (computing,), (step,) = (
                contestants.ours(lab, work, 4, library, **settings)
                for library in ("unwrapped", "ours")
            )
            above = step.median / (exchange.median + computing.median) - 1
            timings = map(time_text, (exchange, computing, step))
            table.add(label, *timings, f"{above:.1%}", table.judge("10%", above <= 0.1))
    return table


def small_variables(options):
    """Two ranks on one host train 200 layers of width 32."""
    table = Table("Framework", "Computing alone, ms", "Step, ms", "Added for each variable, µs")
    case = {"widths": (32,) * 201, "batch": 8}
    with Cluster(1) as lab:
        for name, script, python in PLUGINS:
            work = Work(1, (case,), (200,), ranks_per_host=2, task="steps", script=script)
            (computing,), (step,) = (
                contestants.ours(lab, work, 0, library, python) for library in ("unwrapped", "ours")
            )
            added = (step.median - computing.median) / 400
            table.add(name, time_text(computing), time_text(step), f"{added * 1e6:.0f}")
    return table
