"""A whole training iteration's time and peak memory, beside eager PyTorch, Liger and torch.compile.

An iteration is a forward and a backward pass, clipping and AdamW, of a Hugging Face model with
random bfloat16 weights. It needs transformers, and peft for LoRA.
"""

import argparse
import gc
import importlib
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

import torch
import transformers

import lanewise.torch as lt
from timing import describe, installed, median_seconds, print_header, print_row, synchronize

LR = 1e-5
COMMON = {"num_key_value_heads": 8, "tie_word_embeddings": True, "use_cache": False}
MODELS: dict[str, dict[str, Any]] = {
    "llama-1b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "head_dim": 128,
    },
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
}
#: A model, "+lora" if only adapters train, and the tokens of an iteration.
ON_A_GPU = ["llama-1b:2048", "llama-1b:8192", "qwen3-0.6b:8192", "llama-1b+lora:8192"]
ON_THE_CPU = ["smollm2-135m:1024"]
WAYS = {
    "eager": "eager PyTorch",
    "compile": "`torch.compile`",
    "lanewise": "lanewise",
    "lanewise-8": "lanewise, 8-bit state",
    "liger-logits": "Liger, keeping the logits",
    "liger": "Liger",
    "liger-flash": "Liger and FlashOptim",
}
#: What a way needs that only runs on a GPU, by a word in its name.
PACKAGES = {"liger": "liger_kernel", "flash": "flashoptim"}


def new_model(name: str, device: str) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**COMMON | MODELS[name.removesuffix("+lora")])
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def speed_up(model: Any, way: str) -> None:
    if way == "compile":
        torch.compiler.reset()
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    elif way.startswith("lanewise"):
        lt.fuse(model)
    elif way.startswith("liger"):
        patches = importlib.import_module("liger_kernel.transformers")
        patch = getattr(patches, f"apply_liger_kernel_to_{model.config.model_type}")
        has_logits = way == "liger-logits"
        patch(model=model, cross_entropy=has_logits, fused_linear_cross_entropy=not has_logits)


def step_for(params: list[torch.nn.Parameter], way: str) -> Callable[[], object]:
    if way.startswith("lanewise"):
        coded: dict[str, Any] = {"state_bits": 8} if way == "lanewise-8" else {}
        return lt.AdamW(params, LR, max_grad_norm=1.0, rounding="stochastic", **coded).step
    if way == "liger-flash":
        # It refuses master weights for adapters, which are float32.
        bits = None if params[0].dtype == torch.float32 else 24
        flash = importlib.import_module("flashoptim")
        optimizer = flash.FlashAdamW(params, lr=LR, master_weight_bits=bits)
    else:
        optimizer = torch.optim.AdamW(params, LR, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


def iteration_for(run: str, way: str, device: str) -> Callable[[], Any]:
    name, count = run.split(":")
    model = new_model(name, device)
    context = min(int(count), 1024)
    tokens = torch.randint(model.config.vocab_size, (int(count) // context, context), device=device)
    if name.endswith("+lora"):
        peft = importlib.import_module("peft")
        peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    speed_up(model, way)
    step = step_for([param for param in model.parameters() if param.requires_grad], way)

    def iteration() -> Any:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        step()
        model.zero_grad()
        return loss.detach()

    return iteration


def peak_bytes(iteration: Callable[[], Any], device: str) -> int:
    """On a GPU all that is allocated; on the CPU what the iteration adds to the model and state."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        iteration()
        return torch.cuda.max_memory_allocated(device)
    with torch.profiler.profile(profile_memory=True) as profile:
        iteration()
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def measure(run: str, way: str, device: str) -> tuple[str, str]:
    """A cell for each of the two tables."""
    gc.collect()
    iteration = iteration_for(run, way, device)
    synchronize(device)
    start = time.perf_counter()
    loss = iteration().item()
    first = time.perf_counter() - start
    seconds = median_seconds(iteration, device)
    peak = peak_bytes(iteration, device)
    return f"{1e3 * seconds:.1f}, {peak / 1e9:.1f}", f"{first:.1f}, {loss:.4f}"


def import_for(way: str, runs: list[str]) -> None:
    """The imports take longer than the runs."""
    for run in runs:
        name = run.split(":")[0]
        kind = MODELS[name.removesuffix("+lora")]["model_type"]
        importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
        if name.endswith("+lora"):
            importlib.import_module("peft")
    if way.startswith("liger"):
        importlib.import_module("liger_kernel.transformers")


def title(run: str) -> str:
    name, count = run.split(":")
    return f"{name}, {int(count):,} tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--runs", nargs="+", metavar="MODEL[+lora]:TOKENS")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    given = parser.parse_args()
    runs = given.runs or (ON_THE_CPU if given.device == "cpu" else ON_A_GPU)
    print(f"{describe(given.device)}, Transformers {transformers.__version__}\n")
    ways = [way for way in WAYS if way in given.ways]
    for word, package in PACKAGES.items():
        if any(word in way for way in ways) and not installed(package, given.device):
            ways = [way for way in ways if word not in way]

    print_header(["ms, peak GB", *map(title, runs)])
    first_iterations = []
    # Each way has a process to itself, since Liger patches Transformers for the whole process.
    # All have started before the first is timed.
    spawn = multiprocessing.get_context("spawn")
    processes = {way: ProcessPoolExecutor(1, spawn) for way in ways}
    wait([process.submit(import_for, way, runs) for way, process in processes.items()])
    for way, process in processes.items():
        with process:
            cells = [process.submit(measure, run, way, given.device) for run in runs]
            later, first = zip(*(cell.result() for cell in cells), strict=True)
        print_row([WAYS[way], *later])
        first_iterations.append([WAYS[way], *first])
    print()
    print_header(["The first iteration's seconds, and its loss", *map(title, runs)])
    for row in first_iterations:
        print_row(row)


if __name__ == "__main__":
    main()
