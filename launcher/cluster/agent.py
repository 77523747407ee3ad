"""What a launcher starts on each host. It answers questions, and then runs one role."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import byteps_like
from byteps_like import Error, _network
from byteps_like._diagnosis.interfaces import read_interfaces

from . import probes
from .line import BEAT_SECONDS, Line, Message


def _examine(question: Message) -> Message:
    from byteps_like._diagnosis.host import examine

    return {"facts": examine(os.environ | question["environment"], question["ranks"])}


def _hello() -> Message:
    return {
        "version": byteps_like.__version__,
        "machine": _network.machine_identity().rpartition("/")[0],  # Whoever the user is.
        "interfaces": [dataclasses.asdict(each) for each in read_interfaces()],
        "ssh_address": "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3]),
        "free_port": _network.reserved_port("0.0.0.0"),
    }


def _answer_questions(line: Line) -> list[Message]:
    """Until the order to run comes. Returns that, and the messages behind it."""
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:  # So that the beats go on.
        handlers: dict[str, Callable[[Message], Message]] = {
            "listen": lambda _: stack.enter_context(probes.Target()).description,
            "reach": lambda asked: {"reached": probes.reach(asked["targets"], asked["seconds"])},
            "measure": lambda asked: {"rate": probes.measure(asked["target"], asked["seconds"])},
            "examine": _examine,
        }
        working: dict[Future[Message], str] = {}
        while not line.is_cut:
            messages = line.wait(0.005 if working else BEAT_SECONDS)[0]
            for position, message in enumerate(messages):
                if message["kind"] == "run":
                    return messages[position:]
                working[thread.submit(handlers[message["kind"]], message)] = message["kind"]
            for answer in [answer for answer in working if answer.done()]:
                line.send(working.pop(answer), **answer.result())
    return []


def main() -> None:
    invitation = json.loads(sys.stdin.buffer.readline() or "null")
    if invitation is None:
        return
    line = Line(invitation, _hello())
    if messages := _answer_questions(line):
        from .role import Role

        Role(line, messages[0]).run(messages[1:])
    while not line.is_cut:  # Until the launcher has read all.
        line.wait(BEAT_SECONDS)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(str(error))
