"""Greedy generation with a language model of transformers, compiled once.

    python examples/generate_text.py "Why is the sky blue?"

The number of new tokens and the length of the key-value cache are symbolic, so one build serves the
prompt and every decoding step. It needs torch, transformers and jinja2.
"""

import argparse
import time

import numpy as np
import torch
import transformers
from torch.export import Dim

from tensorir import graph


class LayerCache(transformers.DynamicLayer):
    """Stores the new keys and values in the last rows of `memory`, where DynamicLayer would copy
    the whole cache to append them."""

    def __init__(self, memory, count):
        super().__init__()
        self.memory, self.past = memory, memory.shape[0] - count

    def get_seq_length(self):
        return self.past

    def update(self, keys, values, *args, **kwargs):
        rows = torch.arange(keys.shape[2]) + self.past
        self.memory[rows] = torch.cat([keys, values]).permute(2, 0, 1, 3)
        return self.memory.permute(1, 2, 0, 3).split(1)


class Step(torch.nn.Module):
    """Takes the new tokens, and for each layer a row for every token so far, these included.
    Returns the logits of the next token."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, memories):
        cache = transformers.Cache(layers=[LayerCache(x, tokens.shape[0]) for x in memories])
        return self.model(tokens[None], cache=cache, use_cache=True, logits_to_keep=1).logits[0, -1]


def empty_cache(config, capacity):
    """The position is the first axis, so the rows that are in use are contiguous."""
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    shape = capacity, 2, heads, width
    return [np.zeros(shape, np.float32) for _ in range(config.num_hidden_layers)]


def compile_step(model):
    memories = [*map(torch.from_numpy, empty_cache(model.config, 8))]
    count, length = (
        Dim(x, min=1, max=model.config.max_position_embeddings) for x in ("count", "length")
    )
    shapes = {0: count}, [{0: length}] * len(memories)
    return graph.build(graph.from_torch(Step(model).eval(), (torch.arange(3), memories), shapes))


def generate(step, config, prompt_ids, count, stop=()):
    """Yields the next `count` tokens, or fewer if one is in `stop`."""
    cache, tokens, length = empty_cache(config, len(prompt_ids) + count), prompt_ids, 0
    for _ in range(count):
        length += len(tokens)
        (logits,) = step(np.array(tokens, np.int64), [memory[:length] for memory in cache])
        tokens = [int(logits.argmax())]
        yield tokens[0]
        if tokens[0] in stop:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        prompt_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        prompt_ids = tokenizer.encode(options.prompt)
    step = compile_step(model)

    tokens, times = [], [time.perf_counter()]
    for token in generate(step, model.config, prompt_ids, options.tokens, [tokenizer.eos_token_id]):
        tokens.append(token)
        times.append(time.perf_counter())
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    if len(tokens) > 1:
        print(f"\nThe prompt of {len(prompt_ids)} tokens took {times[1] - times[0]:.3f} s.")
        print(f"Decoding ran at {(len(tokens) - 1) / (times[-1] - times[1]):.1f} tokens a second.")


if __name__ == "__main__":
    main()
