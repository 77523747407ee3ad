"""`bps timeline`: merges a job's recordings into a trace and a report."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from byteps_like import Error, UsageError
from byteps_like._recording import perfetto, recordings
from byteps_like._text import listed

from ..diagnostics import report
from ..diagnostics.summary import summarise
from ..log import logger

EPILOG = """\
It writes timeline.json, for https://ui.perfetto.dev or chrome://tracing, and report.html. Where
hosts share no disk, copy their folders here first. The job may have crashed, or still be running.

example: BYTEPS_TRACE_ON=1 bps run -np 4 python train.py && bps timeline trace"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folders",
        nargs="+",
        type=Path,
        metavar="DIR",
        help="folders to search for recordings, at any depth",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help="where to write the two files [the first DIR]",
    )
    add(
        "--job",
        metavar="ID",
        help="the job's id, with which its files' names begin [the latest job]",
    )
    add("--json", action="store_true", help="print the report's figures as JSON")


def _files_of_one_job(folders: list[Path], wanted: str | None) -> list[Path]:
    """Return the recordings of the job whose id starts with `wanted`, or else of the latest job."""
    jobs = recordings.by_job(recordings.find(folders))
    if not jobs:
        raise UsageError(
            f"There is no recording in {listed(folders)}. Run the job with BYTEPS_TRACE_ON=1."
        )
    *earlier, latest = jobs
    if wanted is None:
        if earlier:
            others = listed(reversed(earlier))
            logger.info("This is the latest job, %s. --job selects %s.", latest, others)
        return jobs[latest]
    matches = [job for job in jobs if job.startswith(wanted)]
    if len(matches) != 1:
        raise UsageError(f"--job {wanted} must be the start of one of {listed(jobs, 20)}.")
    return jobs[matches[0]]


def main(arguments: argparse.Namespace) -> int:
    try:
        files = _files_of_one_job(arguments.folders, arguments.job)
        found = recordings.read_all(files)
        if not any(one.operations or one.steps or one.services for one in found):
            raise UsageError(
                "The job has not come to BYTEPS_TRACE_START_STEP, so nothing was recorded. "
                "Lower that, or use HOROVOD_TIMELINE to record from the start."
            )
        first = arguments.folders[0]
        output = arguments.output or (first if first.is_dir() else files[0].parent)
        output.mkdir(parents=True, exist_ok=True)
        paths = {"trace": output / "timeline.json", "report": output / "report.html"}
        summary = summarise(found)
        perfetto.write(found, paths["trace"])
        paths["report"].write_text(report.page(summary), encoding="utf-8")
    except OSError as error:
        raise Error(f"{error.filename or 'The output'}: {error.strerror}.") from None
    if arguments.json:
        print(json.dumps({"version": 1} | paths | asdict(summary), default=str))
        return 0
    print("\n".join(map(str, summary.findings)) or summary.verdict)
    if summary.missing_ranks:
        print(f"There is no recording of rank {listed(summary.missing_ranks)}.")
    print(f"Trace:  {paths['trace']}\nReport: {paths['report']}")
    return 0
