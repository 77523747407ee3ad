"""init() under real external launchers: mpirun, torchrun and srun, and the Kubernetes example."""

import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import pytest
import yaml
from cluster_labs import Hosts, Mpi, Slurm
from netlab import Cluster

from byteps_like._bootstrap.torchrun import Store, StoreRendezvous
from byteps_like._config.settings import Settings
from byteps_like._host.processors import read_processors

RANK = [sys.executable, Path(__file__).with_name("launched_rank.py")]
# The positions of a job's ranks. Each is the rank, its host, its local rank and the local size.
UNEVEN = [[0, "host0", 0, 2], [1, "host0", 1, 2], [2, "host1", 0, 1]]
CYCLIC = [[0, "host0", 0, 2], [1, "host1", 0, 1], [2, "host0", 1, 2]]
TOGETHER = [[0, "host1", 0, 2], [1, "host1", 1, 2]]
TWO_EACH = [[rank, f"host{rank // 2}", rank % 2, 2] for rank in range(4)]


@pytest.fixture(scope="module")
def lab(as_root):
    with Cluster(3) as cluster:
        yield cluster


@pytest.fixture
def mpi(lab, tmp_path):
    with Mpi(lab, tmp_path) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def slurm(lab, tmp_path_factory):
    with Slurm(lab, tmp_path_factory.mktemp("slurm")) as hosts:
        yield hosts.boot()


def parse(output):
    lines = map(json.loads, re.findall(r"REPORT (\{.*?\})", output))
    return sorted(lines, key=lambda line: line["position"])


def reports(process):
    return parse(process.succeed())


def check(process, positions, times=1):
    """Checks that each of the positions was reported `times` times, and returns the reports."""
    found = reports(process)
    assert [line["position"] for line in found] == sorted(positions * times), process.output
    assert all(
        (line["task"], line["size"]) == (line["position"][0], len(positions)) for line in found
    )
    return found


def thread_shares(found):
    """The two thread counts that each rank should get from its share of the cores."""
    return [[str(read_processors().threads_for_each(line["position"][3]))] * 2 for line in found]


def test_mpirun_on_uneven_hosts_and_again_after_shutdown(mpi):
    steps = ["own_home", "report", "leave", "child", "report", "no_frameworks", "mpi"]
    found = check(mpi.open_mpi("-np", 3, "-H", "host0:2,host1:1", *RANK, *steps), UNEVEN, 2)
    assert [line["threads"] for line in found] == thread_shares(found)


def test_mpirun_round_robin_after_mpi_init_with_the_users_threads(mpi):
    hosts = ["-np", 3, "-H", "host0:2,host1:2", "--map-by", "node"]
    found = check(mpi.open_mpi(*hosts, *RANK, "mpi", "report", "mpi", OMP_NUM_THREADS=3), CYCLIC)
    assert [line["threads"] for line in found] == [["3", "3"]] * 3


def test_mpirun_on_one_host(mpi):
    check(mpi.open_mpi("-np", 2, "-H", "host1:2", *RANK, "report"), TOGETHER)


def test_mpirun_falls_back_to_master_addr_when_a_port_is_taken(mpi):
    words = ["-np", 3, "-H", "host0:2,host1:1", *RANK, "ports_are_taken", "report"]
    check(mpi.open_mpi(*words, MASTER_ADDR="host0", MASTER_PORT=29500), UNEVEN)


def test_mpirun_stands_in_for_bpslaunch(mpi, lab):
    with jobs.Job(2, 1, lab, HOME=mpi.folder) as job:
        job.start("scheduler")
        job.start("server", host=2)
        variables = {name: value for name, value in job.variables.items() if value is not None}
        words = ["-np", 3, "-H", "host0:2,host1:2", "--map-by", "node", *RANK, "report"]
        check(mpi.open_mpi(*words, **variables), CYCLIC)
        job.succeed()


def test_mpirun_without_its_first_rank(mpi):
    words = ["-np", 2, "-H", "host0,host1", *RANK, "first_is_absent", "report"]
    process = mpi.open_mpi(*words, BYTEPS_START_TIMEOUT=3)
    jobs.all_fail_with([process], "START_TIMEOUT", seconds=jobs.WAIT_TIMEOUT)


def test_mpich(mpi):
    steps = ["own_home", "report", "leave", "child", "report"]
    hosts = ["-np", 3, "-hosts", "host0:2,host1:1"]
    check(mpi.mpich(*hosts, *RANK, *steps), UNEVEN, 2)
    check(mpi.mpich(*hosts, *RANK, "report", MASTER_ADDR="host0"), UNEVEN)
    check(mpi.mpich("-np", 2, "-hosts", "host1:2", *RANK, "report"), TOGETHER)


def test_torchrun_restarts_and_its_store_gets_no_secret(lab, tmp_path):
    """torchrun's two agents count restarts differently, since only one sees a failure."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--max-restarts", 1]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"{lab.address(0)}:29400"]
    steps = [RANK[1], "report", "store_has_no_secret", "host1_fails_once"]
    with Hosts(lab, tmp_path) as hosts:
        nodes = []
        for host in range(2):
            own = ["--rdzv-conf", f"is_host={int(host == 0)}", "--local-addr", lab.address(host)]
            nodes.append(hosts.start([*torchrun, *own, *steps], host, BYTEPS_START_TIMEOUT=120))
        found = [[line["size"] for line in reports(node)] for node in nodes]
    assert found == [[2, 2], [2, 2]]


def test_a_rendezvous_in_a_store_ignores_what_earlier_ones_have_left():
    from torch.distributed import HashStore

    store, settings = HashStore(), Settings(start_timeout=60)

    def attend(rank, attempt, delay):
        time.sleep(delay)
        given = {"MASTER_ADDR": f"127.0.0.{attempt}"}
        rendezvous = StoreRendezvous(Store(store, rank, 2), given)
        return rendezvous.agree(settings, lambda arrivals: [each.route for each in arrivals])

    for attempt, delays in enumerate([(0, 0), (0.3, 0), (0, 0.3)], 1):
        with ThreadPoolExecutor(2) as ranks:
            decisions = list(ranks.map(attend, range(2), [attempt] * 2, delays))
        assert decisions == [[f"127.0.0.{attempt}"] * 2] * 2


def srun(slurm, *words, **variables):
    return slurm.start(["srun", "--kill-on-bad-exit", *words], **variables)


def test_two_jobs_of_srun_share_hosts(slurm):
    hosts = ["-n3", "-N2", "-w", "host[0-1]"]
    steps = ["report", "leave", "child", "report", "no_frameworks"]
    cyclic = srun(slurm, *hosts, "--distribution=cyclic", *RANK, *steps, MASTER_PORT=29500)
    blocks = srun(slurm, *hosts, "--distribution=plane=2", *RANK, "report", MASTER_PORT=29500)
    found = check(cyclic, CYCLIC, 2) + check(blocks, UNEVEN)
    assert [line["threads"] for line in found] == thread_shares(found)


@pytest.mark.parametrize(("step", "ddp"), [("backend", 0), ("as_a_trainer", 1)])
def test_srun_and_the_torch_backend(slurm, step, ddp):
    process = srun(slurm, "-n2", "-N2", "-w", "host[1-2]", *RANK, step, "report", BYTEPS_DDP=ddp)
    check(process, [[0, "host1", 0, 1], [1, "host2", 0, 1]])


def test_byteps_ddp_under_a_torchrun_that_srun_has_started(slurm):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes",
        2,
        "--master-addr",
        "host1",
    ]
    command = ["sh", "-c", '"$@" --node-rank "$SLURM_NODEID" "$0" as_a_trainer report', RANK[1]]
    process = srun(slurm, "-n2", "-N2", "-w", "host[1-2]", *command, *torchrun, BYTEPS_DDP=1)
    check(process, [[0, "host1", 0, 1], [1, "host2", 0, 1]])


def test_srun_names_a_rank_that_never_comes(slurm):
    process = srun(slurm, "-n3", "-N2", *RANK, "last_is_absent", "report", BYTEPS_START_TIMEOUT=2)
    jobs.all_fail_with(
        [process], "did not come together", "Missing: rank", seconds=jobs.WAIT_TIMEOUT
    )


def test_srun_on_hosts_that_share_no_home_says_what_to_copy(slurm):
    process = srun(slurm, "-n2", "-N2", *RANK, "own_home", "report")
    jobs.all_fail_with([process], "Rank 1 was turned away by rank 0", "Copy that file from")


@pytest.mark.parametrize("fate", ["killed", "fails"])
def test_an_elastic_job_of_srun_outlives_rank_0_and_its_scheduler(slurm, fate):
    command = ["srun", "--no-kill", "-n3", "-N2", *RANK, "first_is_lost"]
    process = slurm.start(command, BYTEPS_MIN_RANKS=2, FATE=fate)
    process.wait()
    sizes = re.findall(r"SIZES (.*)", process.output)
    assert len(sizes) == 2 and sizes[0] == sizes[1], process.output
    assert sizes[0] in ("[3, 3, 3, 2, 2, 2]", "[3, 3, 2, 2, 2, 2]")
    assert "has taken over as the scheduler" in process.output


@pytest.mark.parametrize(
    "both", [{"BYTEPS_ENCRYPT": 1, "DMLC_ENABLE_RDMA": 1}, {"BYTEPS_DDP": 1, "BYTEPS_MIN_RANKS": 1}]
)
def test_srun_refuses_features_that_cannot_work_together(slurm, both):
    jobs.all_fail_with([srun(slurm, "-N2", "-n2", *jobs.INIT, **both)], "ConfigError", *both)


def test_srun_refuses_a_wrong_number_of_workers(slurm):
    process = srun(slurm, "-n2", "-N2", *RANK, "report", DMLC_NUM_WORKER=1)
    jobs.all_fail_with([process], "DMLC_NUM_WORKER is 1, but srun has put 2 ranks on 2 hosts")


def test_only_the_tasks_of_a_step_are_its_ranks(slurm):
    alone = slurm.start(["salloc", "-n2", "-N2", *RANK, "report"])
    nested = srun(slurm, "-n2", "-N2", jobs.BPS, "run", "-np", 1, *RANK, "report")
    assert [line["size"] for line in reports(alone) + reports(nested)] == [1, 1, 1]


def test_the_slurm_example(slurm, lab, tmp_path):
    before, log = lab.traffic(2)[1], tmp_path / "log"
    script = jobs.ROOT / "example/slurm/train.sbatch"
    sbatch = ["sbatch", "--parsable", f"--output={log}", script, *RANK, "report", "traffic"]
    query = ["squeue", "--noheader", "--states=all", "--format=%T", "--job"]
    query.append(slurm.start(sbatch).succeed().strip())
    jobs.wait_until(lambda: slurm.start(query).succeed().strip() in ("COMPLETED", "FAILED"))
    assert slurm.start(query).succeed().strip() == "COMPLETED", log.read_text()
    assert [line["position"] for line in parse(log.read_text())] == TWO_EACH
    assert lab.traffic(2)[1] - before > 100_000


def test_the_kubernetes_examples_commands_and_variables(lab, tmp_path):
    """The scheduler's pod and the server's share a host, which has the service's name."""
    manifest = (jobs.ROOT / "example/kubernetes/job.yaml").read_text()
    config, service, *roles = yaml.safe_load_all(manifest)
    labels = [role["spec"]["template"]["metadata"]["labels"] for role in roles]
    assert [service["spec"]["selector"] == own for own in labels] == [True, False, False]
    with Hosts(lab, tmp_path, {service["metadata"]["name"]: 2}) as hosts:
        pods = []
        for role in roles:
            (container,) = role["spec"]["template"]["spec"]["containers"]
            assert container["envFrom"] == [{"configMapRef": {"name": config["metadata"]["name"]}}]
            command = container["command"] + [*RANK, "report"] * ("args" in container)
            for index in range(role["spec"].get("completions", 1)):
                sources, variables = {"fieldRef": index, "secretKeyRef": "secret"}, {}
                for entry in container["env"]:
                    variables[entry["name"]] = (
                        entry.get("value") or sources[min(entry["valueFrom"])]
                    )
                host = index if role["spec"].get("completionMode") == "Indexed" else 2
                pods.append(hosts.start(command, host, **config["data"], **variables))
        found = [line for pod in pods for line in reports(pod)]
    assert [line["position"] for line in found] == TWO_EACH
    assert not (tmp_path / ".byteps_like_token").exists()
