"""Which of several workers' failures the launcher reports as the job's."""

from byteps_like._launcher.cluster.failures import RoleState, first_cause
from byteps_like._launcher.local.process import ExitResult
from byteps_like._launcher.local.supervisor import Progress


def worker(result, generation=0):
    return RoleState(None, [], progress=Progress(generation=generation), result=result)


def test_a_failure_of_its_own_counts_before_an_error_that_was_only_heard():
    own = ExitResult(7, "Rank 2 exited with status 7.", label="2")
    workers = [worker(ExitResult(1, "A rank is lost.", is_secondary=True)), worker(own)]
    assert first_cause(workers, workers, is_elastic=False) == own


def test_the_label_comes_from_the_worker_at_fault_whatever_the_message_says():
    heard = ExitResult(1, "worker rank 0 is named here", is_secondary=True)
    workers = [worker(heard), worker(heard._replace(label="2"))]
    assert first_cause(workers, workers, is_elastic=False).label == "2"


def test_an_elastic_job_has_recovered_from_failures_in_earlier_generations():
    failed = worker(ExitResult(9, "Rank 1 was killed."), generation=0)
    survivor = worker(ExitResult(0), generation=1)
    assert first_cause([failed], [failed, survivor], is_elastic=True).status == 0
