"""Types for command-line arguments."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable

from byteps_like._settings import whole_number


def count(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            return whole_number(lowest, highest)(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not {error}") from None

    return parse


def byte_size(text: str) -> int:
    """Such as 4096, 64K, 16MiB or 1G. The units are powers of 1024."""
    match = re.fullmatch(r"([1-9][0-9]{0,12})(?:([KMG])(?:i?B)?)?", text, re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64K, 16M or 1G")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())
