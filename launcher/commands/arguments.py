"""Converters for command-line arguments, to pass to argparse as `type`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from byteps_like._config import settings

T = TypeVar("T")


def _for_argparse(read: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap a parser whose ValueError says what the text should have been."""

    def parse(text: str) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not {error}") from None

    return parse


def count(lowest: int, highest: int) -> Callable[[str], int]:
    return _for_argparse(settings.whole_number(lowest, highest))


def seconds(lowest: float) -> Callable[[str], float]:
    return _for_argparse(settings.seconds(lowest))


def byte_size(text: str) -> int:
    """Read a size such as 4096, 64K, 16MiB or 1G. The units are powers of 1024."""
    match = re.fullmatch(r"([1-9][0-9]{0,12})(?:([KMG])(?:i?B)?)?", text, re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64K, 16M or 1G")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def quantity(
    units: Mapping[str, float], wanted: str, may_be_zero: bool = False, unclear: str = "(?!)"
) -> Callable[[str], float]:
    """Make a converter for a number with a unit.

    Args:
        units: The factor of each unit, in lower case. The user may write a unit in any case.
        wanted: What the error message says that the text should be.
        may_be_zero: Accept 0, which needs no unit.
        unclear: A pattern of spellings to refuse, because they could mean bits or bytes.
    """

    def read(text: str) -> float:
        match = re.fullmatch(
            r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d\d?)?) *([a-z/]*)", text.strip().lower()
        )
        if match is None or len(text) > 30 or re.search(unclear, text):
            raise ValueError(wanted)
        value = float(match[1])
        if (value == 0 and not may_be_zero) or (value != 0 and match[2] not in units):
            raise ValueError(wanted)
        return value and value * units[match[2]]

    return _for_argparse(read)


def listening_address(text: str) -> tuple[str, int]:
    """Read [HOST:]PORT. Without a host it is the loopback."""
    host, _, port = text.rpartition(":")
    return host.strip("[]") or "127.0.0.1", count(1, 65535)(port)
