"""Fine-tune pretrained SmolLM2 on a text file, with LoRA and the Trainer of transformers.

The one line that is Tilewright's is `tw.patch(model)`. The model's logits, which are its largest
tensor, then never exist. Run it again with --stock to see the same losses in more memory.

    pip install transformers accelerate peft
    python examples/finetune_smollm2.py [TEXT_FILE] [--steps 10] [--stock] [--save FOLDER]
"""

import argparse
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments, set_seed

import tilewright as tw
from finetune_gpt2 import batches_of, load, read_options
from whole_stack import peak_memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stock", action="store_true", help="leave the model unpatched")
    parser.add_argument("--save", metavar="FOLDER", help="where to save the adapters")
    text, options = read_options(parser, arguments, steps=10, batch=2, length=512)
    set_seed(0)
    tokenizer, model = load(MODEL)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    if not options.stock:
        print(tw.patch(model))

    batches = batches_of(text, tokenizer, options.steps, options.batch, options.length)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in batches.flatten(0, 1)]
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = Trainer(model, settings, train_dataset=data)
        trainer.train()
    if options.save:
        model.save_pretrained(options.save)

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak_memory()
    print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f}, in at most {peak >> 20} MiB.")
    return losses


if __name__ == "__main__":
    main()
