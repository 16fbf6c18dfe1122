"""The manual's examples run, and its links lead somewhere.

A page's blocks run in order, among the names that a reader would have. A block after the line
`<!-- tested in FILE -->` needs a set-up of its own, which that file has.
"""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import lanewise as lw
import lanewise.torch as lt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    pattern = rf"(?:<!-- tested in (\S+) -->\n)?```{language}\n(.*?)```"
    for elsewhere, code in re.findall(pattern, page.read_text(), re.DOTALL):
        assert (ROOT / elsewhere).exists()
        if not elsewhere:
            yield code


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
        "scale": 4.0,
        "scales": torch.ones(4, device=device),
    }


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(blocks(page, "python"))], ids=lambda page: page.name
)
def test_python_examples(page, torch_device):
    names = readers_names(torch_device, learns=page.stem == "autograd")
    for code in blocks(page, "python"):
        exec(code.replace('"cuda"', f'"{torch.device(torch_device).type}"'), names)


CPP = """
#include <lanewise/catalogue.h>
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
  %s
}
"""


def test_cpp_examples(tmp_path):
    build = os.environ.get("LANEWISE_BUILD") or pytest.skip("make test names the build folder")
    source = CPP % "".join(f"{{{code}}}" for page in PAGES for code in blocks(page, "cpp"))
    options = ["-std=c++20", f"-I{ROOT}/include", f"-L{build}", f"-Wl,-rpath,{build}"]
    command = ["c++", "-xc++", "-", *options, "-llanewise", "-o", tmp_path / "examples"]
    subprocess.run(command, input=source.encode(), check=True)
    subprocess.run(tmp_path / "examples", check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#: ]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
