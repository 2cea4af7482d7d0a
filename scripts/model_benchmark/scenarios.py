"""The measurements that need no rival: compile time against depth, and generating text."""

from __future__ import annotations

import os
import sys
import time
from importlib import import_module
from pathlib import Path

import torch
import transformers

from model_benchmark import models
from tensorir import graph

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain in detail why the sky is blue."
GENERATED = 64


def compare_depths() -> None:
    """A narrow Llama, so that the time is the compiler's and not that of copying weights."""
    os.environ["TENSORIR_CACHE"] = "off"
    print("\n| Layers | Import, s | Build, s |\n| ---: | ---: | ---: |")
    for layers in 1, 30, 300:  # The first only loads the compiler.
        config = transformers.LlamaConfig(
            vocab_size=512,
            hidden_size=128,
            intermediate_size=256,
            num_attention_heads=4,
            num_hidden_layers=layers,
        )
        model = transformers.LlamaForCausalLM(config).eval()
        module, start = models.FirstOutput(model, "input_ids", use_cache=False), time.perf_counter()
        imported = graph.from_torch(module, (torch.zeros(1, 16, dtype=torch.int64),))
        middle = time.perf_counter()
        graph.build(imported, progress=False)
        if layers > 1:
            print(f"| {layers} | {middle - start:.1f} | {time.perf_counter() - middle:.1f} |")


def generate() -> bool:
    """Returns whether the tokens are those that transformers generates."""
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    example = import_module("generate_text")
    model = models.pretrained("AutoModelForCausalLM", CHAT_MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    step = example.compile_step(model)

    def by_transformers() -> list[int]:
        options = {"max_new_tokens": GENERATED, "do_sample": False, "eos_token_id": None}
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)  # Otherwise each end of a turn would be taken for padding.
        return model.generate(ids, attention_mask=mask, **options)[0, len(prompt) :].tolist()

    found = {}
    runs = {"tensorir": lambda: [*example.generate(step, model.config, prompt, GENERATED)]}
    for name, run in {**runs, "transformers": by_transformers}.items():
        times = []
        for _ in range(3):
            start = time.perf_counter()
            found[name] = run()
            times.append(time.perf_counter() - start)
        rate = GENERATED / sorted(times)[1]
        print(f"{name}: {rate:.1f} tokens a second, the prompt of {len(prompt)} tokens included")
    is_same = found["tensorir"] == found["transformers"]
    print(f"The {len(found['tensorir'])} tokens are {'the same' if is_same else 'NOT the same'}.")
    return is_same
