"""Hugging Face's Trainer: torchrun --standalone --nproc-per-node 2 examples/hugging_face.py"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import uccl_py.torch

WORDS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default=uccl_py.torch.BACKEND)
    backend = parser.parse_args().backend
    if has_gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)  # before TrainingArguments, which would choose another

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, n_embd=32, n_layer=1, n_head=2))
    texts = [(torch.arange(12) + start) % WORDS for start in range(256)]  # It learns to count.
    data = [{"input_ids": text, "labels": text} for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=not has_gpu,
            learning_rate=0.01,
            num_train_epochs=2,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:50])
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    if dist.get_rank() == 0:
        print(f"On {dist.get_backend()}, the loss fell from {before:.5f} to {after:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
