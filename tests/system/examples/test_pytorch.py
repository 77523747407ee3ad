"""The PyTorch examples run as their documentation says, and learn."""

import re
import runpy
import sys

import pytest
import torch
from jobs import BPS, ROOT, Job, Process
from van_checks import statistics

EXAMPLES = ROOT / "example/pytorch"
DIGITS = [sys.executable, EXAMPLES / "train_digits.py"]
EPOCHS, STEPS_PER_EPOCH = 3, 25


def test_the_readme_command_learns_the_digits():
    with Process([BPS, "run", "-np", 2, *DIGITS]) as launcher:
        output = launcher.succeed()
    assert "20/20" in output
    assert float(re.search(r"Test accuracy: (\S+)%", output)[1]) > 95


@pytest.fixture(scope="module")
def plain_weights():
    """The same training in plain PyTorch, on whole batches."""
    example = runpy.run_path(str(DIGITS[1]))
    (images, labels), held_out = example["load_data"](), example["TEST_IMAGES"]
    torch.manual_seed(0)
    model = example["make_model"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    shuffle = torch.Generator().manual_seed(0)
    for _ in range(EPOCHS):
        order = held_out + torch.randperm(len(labels) - held_out, generator=shuffle)
        for batch in order.reshape(STEPS_PER_EPOCH, -1):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model.state_dict()


def test_digits_on_two_hosts_of_two_ranks(netlab, tmp_path, plain_weights):
    lab = netlab(3, 1000)
    gradients = EPOCHS * STEPS_PER_EPOCH * sum(w.nbytes for w in plain_weights.values())
    for spares in (0, 1):
        before = torch.tensor([lab.traffic(host) for host in range(3)])
        with Job(2, spares, lab) as job:
            options = ["--epochs", EPOCHS, "--save", tmp_path / f"spares{spares}-rank{{rank}}"]
            job.start_all([*DIGITS, *options], ranks=2).succeed()
        carried = (torch.tensor([lab.traffic(host) for host in range(3)]) - before) / gradients
        assert carried[:2].min() > 0.5
        assert carried.max() < 1.1
        assert (carried[2].min() > 0.1) == bool(spares)
    first, *others = (torch.load(file) for file in tmp_path.iterdir())
    assert len(others) == 7
    torch.testing.assert_close(first, plain_weights, rtol=0, atol=1e-4)
    for weights in others:
        torch.testing.assert_close(weights, first, rtol=0, atol=0)


def test_digits_over_libfabric_have_the_bits_of_tcp(netlab, tmp_path):
    lab = netlab(3, 1000)
    for van in ("0", "fabric"):
        variables = {"DMLC_ENABLE_RDMA": van, "FI_PROVIDER": "tcp", "BYTEPS_LOG_LEVEL": "info"}
        with Job(2, 1, lab, **variables) as job:
            job.start_all([*DIGITS, "--epochs", EPOCHS, "--save", tmp_path / van]).succeed()
            if van == "fabric":
                assert statistics(job.servers[0].output)["received"] > EPOCHS * STEPS_PER_EPOCH
    torch.testing.assert_close(
        torch.load(tmp_path / "fabric"), torch.load(tmp_path / "0"), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("model", "parameters", "options"),
    [
        ("resnet50", 25_557_032, ["--fp16-pushpull", "--profiler"]),
        ("vgg16", 138_357_544, ["--num-classes", 10, "--partition", 4096]),
    ],
)
def test_benchmark(model, parameters, options):
    with torch.device("meta"):
        network = runpy.run_path(str(EXAMPLES / "models.py"))[model]()
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters
    command = [sys.executable, EXAMPLES / "benchmark_byteps.py", "--model", model, "--no-cuda"]
    command += ["--batch-size", 1, "--num-warmup-batches", 0, "--num-batches-per-iter", 1]
    with Process([BPS, "run", "-np", 2, *command, "--num-iters", 2, *options]) as launcher:
        output = re.sub(r"\d+\.\d\b", "X", launcher.succeed())
        assert len(list(launcher.directory.glob("pytorch-trace-*"))) == 2 * (
            "--profiler" in options
        )
    wanted = [f"Model: {model}", "Batch size: 1", "Number of CPUs: 2", "Running warmup..."]
    wanted += ["Running benchmark...", "Iter #0: X img/sec per CPU", "Iter #1: X img/sec per CPU"]
    wanted += ["Img/sec per CPU: X +-X", "Total img/sec on 2 CPU(s): X +-X"]
    assert [line for line in output.splitlines() if line in wanted] == wanted


def test_distilgpt2_learns_a_text_and_resumes(tmp_path):
    text = tmp_path / "a text.txt"
    text.write_text("The scheduler greets the spare café server.\r\n" * 30, encoding="utf-16")
    command = [BPS, "run", "-np", 2, sys.executable, EXAMPLES / "finetune_gpt2.py", text]
    command += ["--length", 16, "--batch-size", 3, "--lr", 3e-4, "--output", tmp_path / "tuned"]
    losses = {}
    for options in (["--steps", 4], ["--steps", 5, "--resume"]):
        with Process([*command, *options]) as launcher:
            found = re.findall(r"Step (\d) of \d: loss (\S+)", launcher.succeed())
        assert len(found) == options[1] - len(losses)
        losses.update((int(step), float(loss)) for step, loss in found)
    assert losses[5] < losses[1] / 2


def test_the_elastic_example_outlives_its_first_rank():
    script = [sys.executable, EXAMPLES / "elastic_digits.py", "--epochs", 8, "--kill-at-epoch", 5]
    with Process([BPS, "run", "-np", 3, "--min-np", 2, *script]) as launcher:
        output = launcher.succeed()
    assert re.findall(r"Epoch \d ended on (\d) ranks", output) == list("33333222")
    assert float(re.search(r"Test accuracy: (\S+)%", output)[1]) > 90
