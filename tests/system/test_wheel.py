"""An sdist, the wheel that is built from it, and a fresh environment outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import pytest
from jobs import ROOT, Job, Process

import byteps_like


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    leave_out = shutil.ignore_patterns(
        ".*", "*.so", "*.egg-info", "build", "dist", "horovod", "horovod-tf"
    )
    shutil.copytree(ROOT, folder / "source", ignore=leave_out)
    cached = {"PATH": f"/usr/lib/ccache:{os.environ['PATH']}"}
    with Process([sys.executable, "-m", "build", "-o", folder, folder / "source"], cached) as build:
        build.succeed(900)
    (built,) = folder.glob("*.whl")
    return built


@pytest.mark.timeout(1200)
def test_the_wheel_has_every_module_all_vans_and_its_types(wheel):
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    wanted = {f"byteps_like/{name}{suffix}" for name in ("_core", "_van_verbs", "_van_fabric")}
    wanted |= {"byteps_like/py.typed", "byteps_like/_core.pyi"}
    for folder, package in (("byteps_like", "byteps_like"), ("launcher", "byteps_like/_launcher")):
        wanted |= {
            f"{package}/{p.relative_to(ROOT / folder)}" for p in (ROOT / folder).rglob("*.py")
        }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted
        licence = f"byteps_like-{byteps_like.__version__}.dist-info/licenses/third_party/dlpack"
        assert f"{licence}/LICENSE" in archive.namelist()


@pytest.mark.timeout(1200)
def test_the_source_archive_has_the_source_the_manual_and_the_examples(wheel):
    folders = ["byteps_like", "launcher", "ps_core", "transports", "third_party", "docs", "example"]
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.is_file()]
    wanted = {str(file.relative_to(ROOT)) for file in files if file.suffix not in (".pyc", ".so")}
    wanted |= {"README.md", "CHANGELOG.md", "MANIFEST.in", "pyproject.toml", "setup.py"}
    wanted |= {"PKG-INFO", "setup.cfg"}  # setuptools writes these.
    (path,) = wheel.parent.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    assert {name for name in names if ".egg-info/" not in name} == wanted


def test_a_build_without_openssl_says_what_to_install(tmp_path):
    (tmp_path / "openssl").mkdir()
    (tmp_path / "openssl/ssl.h").write_text("#error This stands for a missing header.")
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    in_clone = ["env", f"--chdir={ROOT}"]
    with Process(command, {"CPPFLAGS": f"-I{tmp_path}"}, in_clone) as build:
        assert build.wait() == 1
        assert "Install libssl-dev" in build.output.splitlines()[-1]


def test_it_serves_without_a_framework_and_trains_with_one(wheel, tmp_path):
    programs = tmp_path / "bin"
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True, timeout=60
    )
    install = ["--python", programs / "python", "install", "--no-compile", wheel]
    with Process([sys.executable, "-m", "pip", *install]) as pip:
        pip.succeed()
    with Process([programs / "bps", "--version"]) as version:
        assert version.succeed() == f"{byteps_like.__version__}\n"
    with Process([programs / "bps", "doctor", "--json"]) as doctor:
        assert json.loads(doctor.succeed())["hosts"][0]["versions"].keys() == {
            "python",
            "byteps_like",
            "numpy",
        }
    script = "import byteps_like.numpy as b; b.init(); assert b.allreduce([b.rank() * 2.0]) == 1"
    with Job(2, 1) as job:
        job.start_all(
            [programs / "python", "-c", script], launcher=[programs / "bpslaunch"]
        ).succeed()
    # Borrow PyTorch from the tests' environment. Python ignores the .pth files in a folder that is
    # added in this way, so the editable byteps_like there stays out.
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    example = shutil.copy(ROOT / "example/pytorch/train_digits.py", tmp_path)
    with Process([programs / "bps", "run", "-np", 2, programs / "python", example]) as job:
        assert float(re.findall(r"accuracy:? ([\d.]+)", job.succeed())[-1]) > 90
