"""What to train: a model, and this repository's own text as its tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import lanewise.torch
from demo.gpt import GPT
from demo.llama import Llama

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ["README.md", "docs/*.md", "include/**/*.h", "python/lanewise/**/*.py"]


@dataclass(frozen=True)
class Task:
    name: str
    make_model: Callable[[], torch.nn.Module]
    tokens: torch.Tensor
    batch: int
    context: int
    lr: float
    steps: int


def repository_text() -> str:
    paths = [path for pattern in SOURCES for path in sorted(ROOT.glob(pattern))]
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def small_gpt(width: int, layers: int, context: int, batch: int, steps: int) -> Task:
    return Task(
        name=f"a GPT of {layers} layers and width {width}",
        make_model=lambda: GPT(width, layers, context),
        tokens=torch.tensor(list(repository_text().encode())),
        batch=batch,
        context=context,
        lr=0.25 / width,
        steps=steps,
    )


def small_llama(width: int, layers: int, context: int, batch: int, steps: int) -> Task:
    return replace(
        small_gpt(width, layers, context, batch, steps),
        name=f"a Llama of {layers} layers and width {width}",
        make_model=lambda: Llama(width, layers, context),
    )


def fused(task: Task) -> Task:
    def make_model() -> torch.nn.Module:
        model = task.make_model()
        lanewise.torch.fuse(model)
        return model

    return replace(task, make_model=make_model)


def pretrained(name: str, context: int, batch: int, steps: int) -> Task:
    """A causal language model from the Hugging Face hub, or from a folder."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    models = transformers.AutoModelForCausalLM
    return Task(
        name=name,
        make_model=lambda: models.from_pretrained(name, dtype=torch.float32),
        tokens=torch.tensor(tokenizer.encode(repository_text())),
        batch=batch,
        context=context,
        lr=5e-5,
        steps=steps,
    )
