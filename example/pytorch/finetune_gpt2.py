"""Fine-tune distilgpt2 on a text file, on as many ranks as the job has.

    bps run -np 2 python example/pytorch/finetune_gpt2.py book.txt --output tuned

It needs `transformers`, and each host downloads the model unless --model names a folder. Rank 0
keeps a checkpoint in --output, and --resume goes on from that, on any number of ranks. The lines
marked "byteps_like" are all that differs from a script for one process.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
import webencodings
from transformers import AutoModelForCausalLM, AutoTokenizer

import byteps_like.torch as bps

CHECKPOINT = "checkpoint.pt"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def text_in(path: str) -> str:
    try:
        text, _ = webencodings.decode(Path(path).read_bytes(), "utf-8", "strict")
        return text.replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from None


def save(checkpoint: object, folder: Path) -> None:
    """Replace the checkpoint in one step, so that a job that is killed keeps the previous one."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, folder / "unfinished.pt")
    (folder / "unfinished.pt").replace(folder / CHECKPOINT)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
    parser.add_argument("text", type=text_in, metavar="FILE", help="in UTF-8, or UTF-16 with a BOM")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=positive, default=100, help="in all, resumed ones included")
    parser.add_argument("--batch-size", type=positive, default=8, help="over all ranks together")
    parser.add_argument("--length", type=positive, default=128, help="tokens in each sample")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--output", type=Path, metavar="DIR", help="where rank 0 saves the model")
    parser.add_argument("--save-every", type=positive, default=50, metavar="STEPS")
    parser.add_argument("--resume", action="store_true", help="from the checkpoint in --output")
    args = parser.parse_args()
    if args.resume and not args.output:
        parser.error("--resume needs --output")

    bps.init()  # byteps_like
    rank, size = bps.rank(), bps.size()
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", bps.local_rank() % gpus) if gpus else torch.device("cpu")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text, verbose=False)["input_ids"])
    if len(tokens) <= args.length:
        parser.error(
            f"the text has {len(tokens)} tokens, but --length needs more than {args.length}"
        )
    model: Any = AutoModelForCausalLM.from_pretrained(args.model)
    if args.length > model.config.max_position_embeddings:
        parser.error(
            f"this model takes a --length of {model.config.max_position_embeddings} at most"
        )
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())  # byteps_like
    done = 0
    if args.resume and rank == 0:  # Only rank 0 needs the file.
        weights, state, done = torch.load(args.output / CHECKPOINT, map_location="cpu")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    done = bps.broadcast_object(done, root_rank=0)  # byteps_like
    bps.broadcast_parameters(model.named_parameters(), root_rank=0)  # byteps_like
    bps.broadcast_optimizer_state(optimizer, root_rank=0)  # byteps_like

    samples = tokens.unfold(0, args.length + 1, 1)
    for step in range(done, args.steps):
        torch.manual_seed(step)  # The same batch on every rank,
        batch = samples[torch.randint(len(samples), (args.batch_size,))]
        torch.manual_seed(step * size + rank)  # but not the same dropout.
        shard = batch[rank::size].to(device)  # byteps_like
        optimizer.zero_grad()
        loss = torch.zeros((), device=device)
        if len(shard):
            logits = model(shard[:, :-1]).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), shard[:, 1:].flatten())
            # The average of the ranks' losses is then the mean over the whole batch.
            loss = loss * len(shard) * size / len(batch)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        loss = bps.allreduce(loss.detach(), name="loss")  # byteps_like
        if rank == 0:
            print(f"Step {step + 1} of {args.steps}: loss {loss.item():.3f}", flush=True)
        is_due = (step + 1) % args.save_every == 0 or step + 1 == args.steps
        if is_due and args.output and rank == 0:
            save((model.state_dict(), optimizer.state_dict(), step + 1), args.output)

    if args.output and rank == 0:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
