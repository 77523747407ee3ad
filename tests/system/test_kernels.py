"""The kernels, on this processor and on emulated ones.

Every sum kernel must give NumPy's bits, on random bit patterns and on all 16-bit values. Every
plane kernel must write the same bytes, and get its input back.
"""

import functools
import platform
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

TYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
TYPES += [np.int8, np.uint8, np.int32, np.int64, np.int16]


def least(total, term):
    """Like np.minimum, but of 0 and -0 it keeps the first. NumPy lets the processor choose."""
    return np.where((term < total) | (term != term), term, total)


def greatest(total, term):
    return np.where((term > total) | (term != term), term, total)


ARITHMETIC = [np.add, least, greatest, np.multiply]
FOLDS = [*ARITHMETIC, np.bitwise_and, np.bitwise_or, np.bitwise_xor]


def expected(inputs, divisor, weights, fold=np.add):
    dtype = inputs.dtype
    if dtype.kind in "iu":
        return functools.reduce(fold, inputs)
    with np.errstate(all="ignore"):
        terms = inputs.astype(np.float32) if dtype.itemsize == 2 else inputs
        if len(weights):
            terms = terms * weights[:, None]
        total = functools.reduce(fold, terms)
        total = total / total.dtype.type(divisor)
        return np.where(np.isnan(total), total.dtype.type(np.nan), total).astype(dtype)


def cases():
    random = np.random.default_rng(0)
    for dtype in map(np.dtype, TYPES):
        is_float = dtype.kind not in "iu"
        for elements in (0, 1, 7, 15, 16, 17, 63, 64, 65, 255, 257, 1000):
            for count in (1, 2, 3, 8):
                noise = np.frombuffer(random.bytes(count * elements * dtype.itemsize), dtype)
                ordinary = (random.standard_normal(count * elements) * 30).astype(int) / 7
                for values in (noise, ordinary.astype(dtype) if is_float else noise[::-1]):
                    inputs = values.reshape(count, elements)
                    yield inputs, count if is_float else 1, np.zeros(0, np.float32)
                    for fold in (FOLDS if dtype == np.uint8 else ARITHMETIC)[1:]:
                        yield inputs, 1, np.zeros(0, np.float32), fold
                    if is_float and dtype.itemsize == 2:
                        yield inputs, 7, random.integers(1, 9, count).astype(np.float32)
        if is_float and dtype.itemsize == 2:
            every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
            for divisor in (1, 2, 3):
                for other in (every[::-1], np.roll(every, 1), random.permutation(every)):
                    yield np.stack([every, other]), divisor, np.zeros(0, np.float32)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A file of all cases for run_kernels.cc, and each case's header and expected bits."""
    path, wanted = tmp_path_factory.mktemp("kernels") / "cases", []
    with path.open("wb") as file:
        for inputs, divisor, weights, *fold in cases():
            head = [TYPES.index(inputs.dtype), *inputs.shape, divisor, len(weights)]
            head.append(FOLDS.index(*fold) if fold else 0)
            file.write(np.array(head, np.uint32).tobytes() + weights.tobytes() + inputs.tobytes())
            wanted.append((head, expected(inputs, divisor, weights, *fold).tobytes()))
    return path, wanted


def check(command, prepared, directory):
    """Runs all cases through the program, checks its results, and returns its kernels' names."""
    path, wanted = prepared
    names = subprocess.check_output([*command, path], cwd=directory, text=True, timeout=200)
    for name in names.split():
        with (directory / name).open("rb") as results:
            for head, bits in wanted:
                same = results.read(len(bits)) == bits
                assert same, f"{name} differs on {head}"
    return names.split()


def check_planes(command):
    return subprocess.check_output(command, text=True, timeout=200).split()


def test_this_processor_uses_its_best_kernel(native, prepared, tmp_path):
    names = check([native(f"kernels-{platform.machine()}")], prepared, tmp_path)
    flags = Path("/proc/cpuinfo").read_text().split()
    flag_of = {"avx512": "avx512bw", "avx2": "avx2", "neon": "asimd"}
    assert names == [name for name, flag in flag_of.items() if flag in flags] + ["portable"]
    names = check_planes([native(f"planes-{platform.machine()}")])
    flag_of["avx512"] = "avx512_vbmi2"
    assert names == [name for name, flag in flag_of.items() if flag in flags] + ["portable"]


@pytest.mark.parametrize(
    ("machine", "processor", "kernels"),
    [
        ("aarch64", "cortex-a53", ["neon", "portable"]),
        ("x86_64", "Haswell", ["avx2", "portable"]),
        ("x86_64", "Nehalem", ["portable"]),
    ],
)
def test_emulated_processor(native, prepared, tmp_path, machine, processor, kernels):
    qemu = [f"qemu-{machine}", "-cpu", processor]
    assert check([*qemu, native(f"kernels-{machine}")], prepared, tmp_path) == kernels
    assert check_planes([*qemu, native(f"planes-{machine}")]) == kernels
