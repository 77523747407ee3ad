"""The barrier that names the ranks which do not come.

Each rank reports to rank 0, and rank 0 answers with the ranks that it has missed. The errors
contain Gloo's words, since scripts look for those.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..._errors import StallError
from .messages import Tag
from .work import Work

# Takes a tensor, the other rank, a tag and a timeout in seconds.
Post = Callable[[torch.Tensor, int, Tag, float | None], Work]

_TAG = "monitored_barrier"
# Rank 0 may wait the whole timeout for a missing rank. The others give it this much longer.
_ANSWER_SECONDS = 30.0
_ADVICE = "Every rank of the group must call it. If they are only slow, raise its timeout."


def lead(send: Post, receive: Post, size: int, timeout: float, names_all: bool) -> None:
    """Do rank 0's part. With `names_all`, the error names every missing rank, not the first."""
    reports = {rank: receive(_nothing(), rank, _TAG, timeout) for rank in range(1, size)}
    for report in reports.values():
        report.start_timer()
    is_missing = torch.zeros(size, dtype=torch.bool, device="cpu")
    for rank, report in reports.items():
        try:
            report.wait()
        except StallError:
            is_missing[rank] = True
    answers = [send(is_missing, rank, _TAG, None) for rank in reports if not is_missing[rank]]
    for answer in answers:
        answer.wait()
    if is_missing.any():
        raise StallError(
            f"Rank 0 timed out in monitoredBarrier: {_name(is_missing, names_all)} failed to pass "
            f"monitoredBarrier in {1000 * timeout:.0f} ms. {_ADVICE}"
        )


def follow(send: Post, receive: Post, rank: int, size: int, timeout: float) -> None:
    """Do the part of any other rank. The timeout bounds its wait for rank 0."""
    is_missing = torch.zeros(size, dtype=torch.bool, device="cpu")
    failure = (
        f"Rank {rank} successfully reached monitoredBarrier, but received errors while waiting "
        "for send/recv from rank 0"
    )
    try:
        send(_nothing(), 0, _TAG, timeout).wait()
        receive(is_missing, 0, _TAG, timeout + _ANSWER_SECONDS).wait()
    except StallError as error:
        raise StallError(f"{failure}, which has not come or has given up. {_ADVICE}") from error
    if is_missing.any():
        raise StallError(f"{failure}: {_name(is_missing, True)} did not come in time. {_ADVICE}")


def _nothing() -> torch.Tensor:
    return torch.empty(0, device="cpu")


def _name(is_missing: torch.Tensor, names_all: bool) -> str:
    ranks = is_missing.nonzero().flatten().tolist()
    return f"Ranks {', '.join(map(str, ranks))}" if names_all else f"Rank {ranks[0]}"
