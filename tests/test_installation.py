import sys
from importlib.metadata import distribution

from jobs import Process


def test_only_one_name_is_installed():
    assert distribution("byteps_like").read_text("top_level.txt").split() == ["byteps_like"]


def test_a_server_imports_no_framework():
    script = "import sys, byteps_like.server; print({'numpy', 'torch'} & set(sys.modules))"
    variables = {"DMLC_ROLE": "server", "DMLC_NUM_WORKER": 1}
    with Process([sys.executable, "-c", script], variables) as process:
        assert process.succeed().splitlines()[-1] == "set()"
