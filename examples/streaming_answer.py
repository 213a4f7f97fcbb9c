"""Downloads a small language model, quantises it, and streams its answer.

python examples/streaming_answer.py "Why is the sky blue?" [--bits 4]
"""

import argparse
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import thunder_like

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("question", nargs="?", default="What is the capital of France?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--bits", type=int, choices=[8, 4], default=8)
options = parser.parse_args()

tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16")
model = thunder_like.jit(thunder_like.quantize(model, bits=options.bits))

chat = [{"role": "user", "content": options.question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**prompt, max_new_tokens=200, streamer=streamer)
