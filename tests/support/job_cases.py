"""Runs a test file's cases in one job, for frameworks that take long to start.

Tests name their case in the parameter `case`, and only the cases of selected tests run. A case that
fails ends the job, and fails only its own test: another job runs the cases that remain.

    def all_cases(run):                 # On the ranks.
        run({"first": first, "second": second})

    @pytest.fixture(scope="module")
    def results(request):
        return job_cases.Results(request, all_cases, ranks=2)

    @pytest.mark.parametrize("case", ["first", "second"])
    def test_case(results, case):
        assert results[case] == [0, 1]  # What each rank has returned.
"""

import functools
import pickle
import tempfile
from pathlib import Path

import jobs

# The limit for all cases together, in seconds. A file with many slow cases takes it as its timeout.
TIMEOUT = 1500


def _run_on_rank(names, directory, cases):
    import byteps_like.numpy as bps

    for index, name in enumerate(names):
        result = cases[name]()
        Path(directory, f"{index}.{bps.rank()}").write_bytes(pickle.dumps(result))
        bps.barrier()  # The next case must not end the job before all have recorded this one.


def _selected(request):
    """If the fixture has a parameter, only the tests with its present value count."""
    items = (item for item in request.session.items if item.path == request.path)
    parameters = (item.callspec.params for item in items if hasattr(item, "callspec"))
    own = getattr(request, "param", None)
    chosen = (each for each in parameters if each.get(request.fixturename) == own)
    return list(dict.fromkeys(each["case"] for each in chosen if "case" in each))


class Results:
    """The selected cases' results. `function` gets `run` and the arguments, as in `jobs.run`."""

    def __init__(self, request, function, *arguments, ranks=2, **variables):
        self._results, self._failures = {}, {}
        size = ranks if isinstance(ranks, int) else sum(ranks)
        names = _selected(request)
        while names:
            with tempfile.TemporaryDirectory() as directory:
                run, failure = functools.partial(_run_on_rank, names, directory), None
                try:
                    jobs.run(function, run, *arguments, ranks=ranks, seconds=TIMEOUT, **variables)
                except AssertionError as error:
                    failure = error
                names = self._record(names, Path(directory), size, failure)

    def _record(self, names, directory, size, failure):
        """Returns the cases that have yet to run."""
        for index, name in enumerate(names):
            files = [directory / f"{index}.{rank}" for rank in range(size)]
            if not all(file.exists() for file in files):
                self._failures[name] = failure or AssertionError(f"{name} has not run")
                return names[index + 1 :]
            self._results[name] = [pickle.loads(file.read_bytes()) for file in files]
        if failure is not None:  # The ranks have failed at their exit, which is no case's fault.
            raise failure
        return []

    def __getitem__(self, case):
        """What the case has returned on each rank. Raises if it has failed."""
        if case in self._failures:
            raise self._failures[case]
        return self._results[case]
