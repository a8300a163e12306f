"""Fine-tunes a pretrained language model on a text file, with LoRA, through Transformers' Trainer.

torchrun --nproc-per-node 2 examples/lora.py notes.txt --output adapter
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer, TrainingArguments

from finetune import positive, read_text
from shardline.transformers import sharded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument(
        "--output", default="adapter", help="a folder that PeftModel.from_pretrained can load"
    )
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch", type=positive, default=4, help="windows in a step, on each rank")
    parser.add_argument("--context", type=positive, default=128)
    parser.add_argument("--lora-rank", type=positive, default=8)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--bf16", action="store_true", help="compute under autocast")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
    parser.add_argument("--stage", type=int, choices=[1, 2, 3], default=2)
    parser.add_argument("--offload", choices=["optimizer", "all"], help="what to keep in host memory")
    parser.add_argument(
        "--quantize",
        choices=["nf4", "int8", "bitsandbytes"],
        help="pack the base model. The last leaves NF4 to that library, as a QLoRA script does",
    )
    options = parser.parse_args()
    text = read_text(options.text)

    arguments = TrainingArguments(
        options.output,
        use_cpu=not torch.cuda.is_available(),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=options.lr,
        bf16=options.bf16,
        logging_steps=0.1,
        save_steps=50,
        save_total_limit=2,
    )
    quantize, four_bits = options.quantize, None
    if quantize == "bitsandbytes":
        quantize, four_bits = None, BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with arguments.main_process_first():  # one rank of each node downloads
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        base = AutoModelForCausalLM.from_pretrained(
            options.model, quantization_config=four_bits, device_map="cpu"
        )
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < options.context:
        raise SystemExit(f"{options.text} has {len(ids)} tokens, and one window needs {options.context}.")
    windows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, options.context, options.context)]
    held_out: Any = [windows.pop() for _ in range(len(windows) // 10)]
    torch.manual_seed(arguments.seed)
    model = get_peft_model(base, LoraConfig(r=options.lora_rank, task_type="CAUSAL_LM"))

    # The one line that differs from a program for DDP.
    kind = sharded(Trainer, stage=options.stage, offload=options.offload, quantize=quantize)
    trainer = kind(model, arguments, train_dataset=windows, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=options.resume or None)
    trainer.save_model()
    if held_out:
        loss = trainer.evaluate(held_out)["eval_loss"]
        if trainer.is_world_process_zero():
            print(f"held-out loss {loss:.4f}")


if __name__ == "__main__":
    main()
