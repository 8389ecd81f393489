"""A transformers model on tilewave's attention: python examples/transformers_model.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewave as tw

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

tw.register_transformers()
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="tilewave", dtype=dtype).to(device)

tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
batch = tokenizer(["The capital of France is", "One, two, three, four, five,"], padding=True, return_tensors="pt")
tokens = model.generate(**batch.to(device), max_new_tokens=6, do_sample=False)
print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")
