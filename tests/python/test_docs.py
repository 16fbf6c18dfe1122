"""The manual's examples run, and its links lead somewhere.

A page's blocks run in order, among the names that a reader would have, and on the CPU where they
name a device that is not under test. A block after the line `<!-- tested in FILE -->` needs a host
program of its own: that test has the block's code, word for word.
"""

import contextlib
import dataclasses
import functools
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import lanewise as lw
import lanewise.torch as lt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def marked_blocks(page, language):
    pattern = rf"(?:<!-- tested in (\S+) -->\n)?```{language}\n(.*?)```"
    return re.findall(pattern, page.read_text(), re.DOTALL)


def blocks(page, language):
    return [code for elsewhere, code in marked_blocks(page, language) if not elsewhere]


def on_the_cpu(code):
    return re.sub(r'"(hip:0|metal:0|mps|sycl:0|vulkan:0)"', '"cpu"', code)


def readers_names(device, learns):
    model = torch.nn.Linear(4, 4, device=device)
    names = {"lw": lw, "lt": lt, "np": np, "torch": torch, "model": model, "step": 7}
    names["loss"] = model(torch.ones(4, device=device)).sum()
    for name in "x", "p", "g", "m", "bias", "bounds", "weight":
        names[name] = torch.randn(4, 4, device=device, requires_grad=learns)
    for name in "tensors", "params", "grads", "master_grads", "moments", "weights":
        names[name] = [torch.randn(size, device=device) for size in (3, 5)]
    for name in "found_inf", "noop_flag":
        names[name] = torch.zeros((), device=device)
    x = names["x"]
    return names | {
        "mask": x > 0,
        "x64": x.double(),
        "codes": x.to(torch.int8),
        "fp8": [grad.to(torch.float8_e4m3fn) for grad in names["grads"]],
        "gain": x.detach().mean(),
        "param": x.detach().bfloat16(),
        "state": {"master_remainder": torch.zeros_like(x, dtype=torch.int16)},
        "scale": 4.0,
        "scales": torch.ones(4, device=device),
    }


@contextlib.contextmanager
def with_a_graph(device, folder):
    if device != "cpu":
        yield {"graph": torch.cuda.CUDAGraph()}
        return
    with mock.patch("torch.cuda.graph", contextlib.nullcontext):
        yield {"graph": None}


@contextlib.contextmanager
def with_one_rank(device, folder):
    from torch.distributed.fsdp import fully_shard

    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh(torch.device(device).type, (1,))
        yield {"fully_shard": functools.partial(fully_shard, mesh=mesh)}
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def with_a_language_model(device, folder):
    """Accelerate's state is global, and each block is a script of its own."""
    import test_trainers as trainers

    with mock.patch.dict(os.environ, ACCELERATE_MIXED_PRECISION="no"):
        trainer = trainers.make_trainer(device, folder, max_steps=1)
        model, data = trainer.model, trainer.train_dataset
        trainers.reset_accelerate()
        yield {
            "Accelerator": functools.partial(trainers.Accelerator, cpu=device == "cpu"),
            "Trainer": type(trainer),
            "lightning": trainers.lightning,
            "args": dataclasses.replace(trainer.args),
            "model": model,
            "data": data,
            "loss": model(**{key: x[None].to(device) for key, x in data[0].items()}).loss,
        }
    trainers.reset_accelerate()


#: What a block needs beyond a reader's names, by a word that it has.
SET_UPS = {
    "torch.cuda.graph(": with_a_graph,
    "fully_shard(": with_one_rank,
    "Trainer(": with_a_language_model,
    "Accelerator(": with_a_language_model,
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples(page, torch_device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = readers_names(torch_device, learns=page.stem == "autograd")
    for code in blocks(page, "python"):
        with contextlib.ExitStack() as stack:
            for set_up in {set_up for word, set_up in SET_UPS.items() if word in code}:
                names |= stack.enter_context(set_up(torch_device, tmp_path))
            exec(on_the_cpu(code).replace('"cuda"', f'"{torch.device(torch_device).type}"'), names)
    if "configure_optimizers" in names:  # a method, which nothing has called
        assert isinstance(names["configure_optimizers"](names["model"]), lt.AdamW)


def test_a_back_ends_examples_run_on_its_device(device):
    named = [code for page in PAGES for code in blocks(page, "python") if f'"{device}"' in code]
    if device == "cpu" or not named:
        pytest.skip("no example is for this device alone")
    for code in named:
        exec(code, readers_names("cpu", learns=False))


def code_only(source):
    return re.sub(r"(//|# |#include).*|\s", "", source)


@pytest.mark.parametrize(
    ("file", "code"),
    [
        pytest.param(file, code, id=page.name)
        for page in PAGES
        for file, code in marked_blocks(page, "(?:python|cpp)")
        if file
    ],
)
def test_an_example_that_needs_a_host_is_in_its_test(file, code):
    assert code_only(code) in code_only((ROOT / file).read_text())


CPP = """
#include <lanewise/catalogue.h>
#include <lanewise/functions.h>
#include <lanewise/lanewise.h>
#include <iostream>
using namespace lanewise;
namespace lw = lanewise;
int main() {
  const auto make = [] { return Tensor::zeros({4}, DType::Float32); };
  const Tensor x = make(), y = make();
  const std::vector<Tensor> xs{x}, ys{y}, params{make()}, grads{make()};
  GradScaler scaler;
  void* cuda_stream = nullptr;
  void* stream = nullptr;
  void* pointer = x.data();
  const int64_t count = x.size();
  %s
}
"""


def test_cpp_examples(tmp_path):
    build = os.environ.get("LANEWISE_BUILD") or pytest.skip("make test names the build folder")
    source = CPP % "".join(f"{{{code}}}" for page in PAGES for code in blocks(page, "cpp"))
    source = on_the_cpu(source)
    options = ["-std=c++20", f"-I{ROOT}/include", f"-L{build}", f"-Wl,-rpath,{build}"]
    command = ["c++", "-xc++", "-", *options, "-llanewise", "-o", tmp_path / "examples"]
    subprocess.run(command, input=source.encode(), check=True)
    subprocess.run(tmp_path / "examples", check=True, stdout=subprocess.DEVNULL)


def test_a_lambda_of_the_wrong_arity_gets_one_error():
    source = """#include <lanewise/kernel.h>
    auto k = lanewise::kernel("k", {"x", "y"}, {"a"}, [](auto x, auto y) { return x + y; });"""
    command = ["c++", "-xc++", "-", "-std=c++20", f"-I{ROOT}/include", "-fsyntax-only"]
    said = subprocess.run(command, input=source, capture_output=True, text=True).stderr
    [error] = re.findall(r"error: .*", said)
    assert "must take one Value for each tensor and scalar" in error


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#: ]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
