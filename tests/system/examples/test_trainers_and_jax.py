"""The examples for stock DDP, Trainer and JAX run as their documentation says, and learn."""

import re
import sys

import pytest
from jobs import BPS, ROOT, Process


def on_two_ranks(flags, script, *arguments):
    command = [BPS, "run", *flags, "-np", 2, sys.executable, ROOT / "example" / script, *arguments]
    with Process(command) as launcher:
        output = launcher.succeed()
    assert "No rank has exchanged" not in output
    return output


@pytest.mark.parametrize(
    ("flags", "script"), [(["--ddp"], "pytorch/ddp_digits.py"), ([], "jax/train_digits.py")]
)
def test_it_learns_the_digits(flags, script):
    output = on_two_ranks(flags, script, "--epochs", 10)
    assert float(re.search(r"Test accuracy: (\S+)%", output)[1]) > 94


def test_trainer_learns_a_text_on_cpus_without_being_told_to(tmp_path):
    """The model is a tiny one with distilgpt2's tokenizer, which saves CI a minute."""
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    text, model = tmp_path / "a text.txt", tmp_path / "model"
    text.write_text("The scheduler greets the spare café server.\r\n" * 30, encoding="utf-16")
    GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=1)).save_pretrained(model)
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(model)
    options = ["--model", model, "--length", 8, "--output_dir", tmp_path / "tuned"]
    options += ["--max_steps", 8, "--logging_steps", 1, "--learning_rate", 0.05]
    output = on_two_ranks(["--ddp"], "transformers/trainer_gpt2.py", text, *options)
    losses = [float(loss) for loss in re.findall(r"\{'loss': '?([\d.]+)", output)]
    assert len(losses) == 8 and losses[-1] < 0.8 * losses[0]
    assert (tmp_path / "tuned/model.safetensors").exists()
