"""Generates text with pretrained GPT-2, on stock PyTorch and then on sdpa_ext, and compares.

pip install transformers
python examples/generate_gpt2.py "Attention is"
"""

import argparse
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sdpa_ext

PROMPTS = ["The history of the printing press begins", "In the morning,"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, attn_implementation="sdpa")
    model.to(device)
    inputs = tokenizer(options.prompts, return_tensors="pt", padding=True).to(device)

    def generate() -> list[str]:
        tokens = model.generate(
            **inputs,
            max_new_tokens=options.tokens,
            do_sample=False,
            pad_token_id=tokenizer.pad_token_id,
        )
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    stock = generate()
    sdpa_ext.enable(strict=True)  # Strict, so that no call is left to PyTorch.
    ours = generate()

    for stock_text, our_text in zip(stock, ours, strict=True):
        print(f"stock:    {stock_text!r}\nsdpa_ext: {our_text!r}\n")
    if stock != ours:
        sys.exit("The texts differ.")
    print(f"The same text both ways, on {device}.")


if __name__ == "__main__":
    main()
