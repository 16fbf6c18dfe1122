"""Tokens a second of a Llama with clipping and AdamW, beside PyTorch's fused AdamW.

It needs transformers and peft. The weights and the tokens are random.
"""

import argparse
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

import lanewise.torch as lt
from timing import describe, median_seconds, print_header, print_row

LR = 1e-5


def llama(layers: int, width: int, device: str) -> Any:
    """By default, the shape of Llama 3.2 1B."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(device):
        return transformers.LlamaForCausalLM(config).train()


def pytorch_step(params: list[torch.nn.Parameter]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(params, LR, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


def iteration_seconds(model: Any, tokens: torch.Tensor, step: Callable[[], object]) -> float:
    def iteration() -> None:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        step()
        model.zero_grad()

    return median_seconds(iteration, tokens.device.type)


def compare(label: str, model: Any, batches: list[torch.Tensor], **precision: Any) -> None:
    params = [param for param in model.parameters() if param.requires_grad]
    steps = pytorch_step(params), lt.AdamW(params, LR, max_grad_norm=1.0, **precision).step
    for tokens in batches:
        theirs, ours = (tokens.numel() / iteration_seconds(model, tokens, step) for step in steps)
        print_row([label, tokens.numel(), f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[2, 8], help="sequences a step")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    model = llama(given.layers, given.width, given.device)
    shapes = [(size, given.context) for size in given.batches]
    batches = [torch.randint(128256, shape, device=given.device) for shape in shapes]

    print(f"{describe(given.device)}; tokens a second\n")
    print_header(["Run", "Tokens a step", "PyTorch", "lanewise", "Times"])
    compare("Full, float32 weights", model, batches)
    compare("Full, bfloat16 weights", model.bfloat16(), batches, rounding="stochastic")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    compare("LoRA, rank 16", adapted, batches)


if __name__ == "__main__":
    main()
