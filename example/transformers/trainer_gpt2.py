"""Fine-tune distilgpt2 on a text file with the Trainer of Hugging Face Transformers.

    bps run --ddp -np 2 python example/transformers/trainer_gpt2.py book.txt --output_dir tuned

Nothing here knows of byteps_like. It takes all flags of `TrainingArguments`, such as --bf16,
--max_steps and --resume_from_checkpoint. Each host downloads the model, unless --model is a folder.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import webencodings
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    default_data_collator,
)


def text_in(path: str) -> str:
    try:
        text, _ = webencodings.decode(Path(path).read_bytes(), "utf-8", "strict")
        return text.replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from None


def main() -> None:
    parser = HfArgumentParser(TrainingArguments, description="Fine-tune a language model.")
    parser.add_argument("text", type=text_in, metavar="FILE", help="in UTF-8, or UTF-16 with a BOM")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--length", type=int, default=128, help="tokens in each sample")
    training, args = parser.parse_args_into_dataclasses()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text, verbose=False)["input_ids"])
    longest = min(len(tokens), model.config.max_position_embeddings)
    if not 2 <= args.length <= longest:
        parser.error(f"--length must be from 2 to {longest} for this text and this model")
    passages = tokens.unfold(0, args.length, args.length)
    samples = [{"input_ids": passage, "labels": passage} for passage in passages]

    trainer = Trainer(model, training, default_data_collator, samples, processing_class=tokenizer)
    trainer.train(training.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
