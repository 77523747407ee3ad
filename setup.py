"""Builds the C++ core. Everything else about the package is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile("MAX_JOBS").install()

core = Pybind11Extension(
    "byteps_like._core",
    sorted(glob("ps_core/**/*.cc", recursive=True) + glob("transports/**/*.cc", recursive=True)),
    depends=glob("ps_core/**/*.h", recursive=True) + glob("transports/**/*.h", recursive=True),
    include_dirs=["."],
    cxx_std=17,
    # A fused multiply-add would give other bits on the processors that have one.
    extra_compile_args=["-O2", "-ffp-contract=off", "-pthread", "-Wall", "-Wextra"],
    extra_link_args=["-pthread"],
)

setup(ext_modules=[core])
