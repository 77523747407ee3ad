"""What the installed package holds, and what it says when a framework is missing or too old."""

import sys
from importlib.metadata import distribution

import pytest
from jobs import Process


def test_only_one_name_is_installed():
    assert distribution("byteps_like").read_text("top_level.txt").split() == ["byteps_like"]


def test_a_server_imports_no_framework():
    script = "import sys, byteps_like.server; print({'numpy', 'torch'} & set(sys.modules))"
    variables = {"DMLC_ROLE": "server", "DMLC_NUM_WORKER": 1}
    with Process([sys.executable, "-c", script], variables) as process:
        assert process.succeed().splitlines()[-1] == "set()"


@pytest.mark.parametrize(
    ("module", "extra"),
    [
        ("byteps_like.torch", "torch"),
        ("byteps_like.tensorflow", "tensorflow"),
        ("byteps_like.keras", "tensorflow"),
        ("byteps_like.tensorflow.keras", "tensorflow"),
        ("byteps_like.keras", "keras"),
        ("byteps_like.jax", "jax"),
        ("byteps_like.mxnet", "mxnet"),
        ("horovod.torch", "torch"),
        ("horovod.tensorflow", "tensorflow"),
        ("horovod.keras", "tensorflow"),
    ],
)
def test_a_plugin_without_its_framework_names_the_extra(tmp_path, module, extra):
    assert extra in distribution("byteps_like").metadata.get_all("Provides-Extra")
    script = tmp_path / "script.py"
    script.write_text(f"import sys; sys.modules['{extra}'] = None; import {module}")
    with Process([sys.executable, "-m", "byteps_like.compat", script]) as process:
        assert process.wait() == 1
        assert f'pip install ".[{extra}]"' in process.output.splitlines()[-1]


@pytest.mark.parametrize(("name", "version"), [("torch", "2.4.1+cpu"), ("tensorflow", "2.9.0")])
def test_a_framework_that_is_too_old_is_refused(tmp_path, name, version):
    (tmp_path / f"{name}.py").write_text(f"__version__ = {version!r}")
    (wanted,) = (text for text in distribution("byteps_like").requires if text.startswith(name))
    command = [sys.executable, "-c", f"import byteps_like.{name}"]
    with Process(command, {"PYTHONPATH": tmp_path}) as process:
        assert process.wait() == 1
        assert (
            f"{version} is installed. Run `pip install '{wanted.split(';')[0]}'`" in process.output
        )
