"""`bps timeline`: merges a job's recordings into a trace and a report."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from byteps_like import Error, UsageError
from byteps_like._diagnosis import perfetto, recordings, report
from byteps_like._diagnosis.summary import summarise
from byteps_like._wording import listed

EPILOG = """\
It writes timeline.json, for https://ui.perfetto.dev or chrome://tracing, and report.html. Where
hosts share no disk, copy their folders here first. The job may have crashed, or still be running.

example: BYTEPS_TRACE_ON=1 bps run -np 4 python train.py && bps timeline trace"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="with recordings, at any depth")
    add("-o", "--output", type=Path, metavar="DIR", help="for the two files [the first DIR]")
    add("--job", metavar="ID", help="the start of its files' names [the latest job]")
    add("--json", action="store_true", help="print the report's figures as JSON")


def _files_of_one_job(folders: list[Path], wanted: str | None) -> list[Path]:
    jobs = recordings.by_job(recordings.find(folders))
    if not jobs:
        raise UsageError(
            f"There is no recording in {listed(folders)}. Run the job with BYTEPS_TRACE_ON=1."
        )
    *earlier, latest = jobs
    if wanted is None:
        if earlier:
            others = listed(reversed(earlier))
            print(
                f"bps: This is the latest job, {latest}. --job selects {others}.", file=sys.stderr
            )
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
