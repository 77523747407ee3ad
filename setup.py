"""Builds the C++ core, and each RDMA van whose library it finds. The rest is in pyproject.toml."""

import os
import shlex
import subprocess
import sysconfig
from glob import glob
from tempfile import TemporaryDirectory

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, setup

ParallelCompile("MAX_JOBS").install()

HEADERS = glob("ps_core/**/*.h", recursive=True) + glob("transports/**/*.h", recursive=True)
# A fused multiply-add would give other bits on the processors that have one.
FLAGS = ["-O2", "-ffp-contract=off", "-pthread", "-Wall", "-Wextra"]
AWS_PREFIX = "/opt/amazon/efa"
# Each van's library, and a program that builds only against a release that is new enough.
DRIVERS = {
    "verbs": (
        "ibverbs",
        "#include <infiniband/verbs.h>\nint main() { return ibv_is_fork_initialized(); }",
    ),
    "fabric": (
        "fabric",
        "#include <rdma/fabric.h>\n"
        'static_assert(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) >= FI_VERSION(1, 11), "");\n'
        "int main() { return fi_version(); }",
    ),
}


def sources(*folders: str) -> list[str]:
    return sorted(file for folder in folders for file in glob(f"{folder}/*.cc", recursive=True))


def builds(program: str, flags: list[str]) -> bool:
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")
    users = shlex.split(" ".join(os.environ.get(name, "") for name in ("CPPFLAGS", "LDFLAGS")))
    with TemporaryDirectory() as scratch:
        command = [*compiler, "-x", "c++", "-", "-o", f"{scratch}/probe", *users, *flags]
        return subprocess.run(command, input=program.encode(), capture_output=True).returncode == 0


def driver(van: str, library: str, probe: str) -> list[Extension]:
    include, link = [], [f"-l{library}"]
    # AWS's own build knows the newest EFA devices, so it comes before the system's.
    for found in glob(f"{AWS_PREFIX}/lib*/lib{library}.so")[:1]:
        include = ["-isystem", f"{AWS_PREFIX}/include"]
        link[:0] = [f"-L{os.path.dirname(found)}", f"-Wl,-rpath,{os.path.dirname(found)}"]
    if not builds(probe, include + link):
        print(f"byteps_like: no {van} van, since lib{library} or its headers are missing or old")
        return []
    extension = Extension(
        f"byteps_like._van_{van}",
        sources(f"transports/{van}"),
        depends=HEADERS,
        include_dirs=["."],
        extra_compile_args=[*FLAGS, "-std=c++17", "-fvisibility=hidden", "-g0", *include],
        extra_link_args=["-pthread", "-Wl,-z,defs", *link],
    )
    return [extension]


core = Pybind11Extension(
    "byteps_like._core",
    sources("ps_core/**", "transports", "transports/tcp", "transports/shm", "transports/rdma"),
    depends=HEADERS,
    include_dirs=["."],
    cxx_std=17,
    extra_compile_args=FLAGS,
    extra_link_args=["-pthread", "-ldl"],
)

setup(ext_modules=[core, *(built for van, how in DRIVERS.items() for built in driver(van, *how))])
