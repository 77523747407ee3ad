"""Runs the programs of tests/integration/released/, to write samples or to read them."""

from jobs import DATA, ROOT, Job

FOLDER = DATA / "0.1.0"


def run_program(python, program, command, **variables):
    """Runs a program on two hosts with a spare server. Only NumPy's has two ranks on one host."""
    ranks = [2, 1] if program.startswith("numpy") else [1, 1]
    file = ROOT / "tests/integration/released" / program
    with Job(2, 1, BYTEPS_MIN_COMPRESS_BYTES=64, BYTEPS_PARTITION_BYTES=96, **variables) as job:
        job.start_all([python, file, command, FOLDER], ranks).succeed()
        assert job.count("is done.") == sum(ranks)
