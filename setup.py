"""Builds the C++ core, and each RDMA van whose library it finds. The rest is in pyproject.toml."""

import os
import shlex
import subprocess
import sysconfig
from glob import glob
from pathlib import Path
from tempfile import TemporaryDirectory

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ParallelCompile("MAX_JOBS").install()

HEADERS = [
    header
    for folder in ("ps_core", "transports", "third_party")
    for header in glob(f"{folder}/**/*.h", recursive=True)
]
# -ffp-contract=off: a fused multiply-add rounds differently, and only some processors have one.
FLAGS = ["-O2", "-ffp-contract=off", "-pthread", "-Wall", "-Wextra"]
# These vectorise the loops marked `omp simd`, square roots included. They need no OpenMP library.
FLAGS += ["-fopenmp-simd", "-fno-math-errno"]
# Each kernel has its own instruction set. Compiling the other two as units would gain little.
COMPILED_FILE_BY_FILE = ("ps_core/coding", "ps_core/kernels", "transports")
# release/build sets the variable, to link OpenSSL statically.
OPENSSL = shlex.split(os.environ.get("OPENSSL_LIBS", "-lssl -lcrypto"))
# It builds only against OpenSSL 1.1.1 or later, which has TLS 1.3.
OPENSSL_PROBE = "#include <openssl/ssl.h>\nint main() { return SSL_CTX_set_num_tickets(0, 0); }"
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
    """Return the C++ files in these folders. `**` stands for any subfolders."""
    return sorted(file for folder in folders for file in glob(f"{folder}/*.cc", recursive=True))


def as_units(files: list[str]) -> list[str]:
    """Replaces each folder's files by one that includes them all, which halves the build's time."""
    result = []
    for folder in sorted({os.path.dirname(file) for file in files}):
        members = [file for file in files if os.path.dirname(file) == folder]
        if folder in COMPILED_FILE_BY_FILE:
            result += members
            continue
        unit = Path("build/units", f"{folder}.cc")
        unit.parent.mkdir(parents=True, exist_ok=True)
        unit.write_text("".join(f'#include "{file}"\n' for file in members))
        result.append(str(unit))
    return result


def packages() -> list[str]:
    """The folder launcher/ is installed as byteps_like._launcher, as pyproject.toml says."""
    launcher = [f"byteps_like._launcher.{name}" for name in find_packages("launcher")]
    return [*find_packages(include=["byteps_like*"]), "byteps_like._launcher", *launcher]


def builds(program: str, flags: list[str]) -> bool:
    """Return whether a C++ program compiles and links, with the user's flags and these."""
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")
    users = shlex.split(" ".join(os.environ.get(name, "") for name in ("CPPFLAGS", "LDFLAGS")))
    with TemporaryDirectory() as scratch:
        source = Path(scratch, "probe.cc")
        source.write_text(program)
        command = [*compiler, str(source), "-o", f"{scratch}/probe", *users, *flags]
        return subprocess.run(command, capture_output=True).returncode == 0


def driver(van: str, library: str, probe: str) -> list[Extension]:
    """Return a list with the van's extension, or an empty one if its library is unusable."""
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


class BuildWithOpenSsl(build_ext):
    """Says what is missing before the compiler does, with its hundreds of lines."""

    def run(self) -> None:
        # If no program builds, the compiler is at fault, and the usual error says so.
        if not builds(OPENSSL_PROBE, OPENSSL) and builds("int main() {}", []):
            raise SystemExit(
                "byteps_like needs OpenSSL 1.1.1 or later, with its headers, to encrypt a job's "
                "traffic. Install libssl-dev on Debian or Ubuntu, openssl-devel on Red Hat, or "
                "openssl with conda. If it lies elsewhere, set CPPFLAGS and LDFLAGS."
            )
        super().run()


core = Pybind11Extension(
    "byteps_like._core",
    as_units(
        sources("ps_core/**", "transports", "transports/tcp", "transports/shm", "transports/rdma")
    ),
    depends=HEADERS,
    include_dirs=["."],
    cxx_std=17,
    extra_compile_args=FLAGS,
    extra_link_args=["-pthread", "-ldl", *OPENSSL],
)

setup(
    packages=packages(),
    cmdclass={"build_ext": BuildWithOpenSsl},
    ext_modules=[core, *(built for van, how in DRIVERS.items() for built in driver(van, *how))],
)
