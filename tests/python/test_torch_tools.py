"""What PyTorch's profiler, anomaly detection and transforms make of a call."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import lanewise as lw
from gradients import leaf


@lw.kernel
def blend(x, y):
    return lw.sqrt(x) * y


def ranges_of(function):
    with profile(activities=[ProfilerActivity.CPU]) as found:
        function()
    return [event for event in found.events() if event.name.startswith("lanewise::")]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_profiler_names_each_launch(torch_device, requires_grad):
    x = leaf((3, 4), torch_device).requires_grad_(requires_grad)

    def step():
        y = lw.norm(lw.sum(blend(lw.gelu(x), 2), axis=-1))
        if requires_grad:
            y.backward()

    names = [event.name.removeprefix("lanewise::") for event in ranges_of(step)]
    assert names[:4] == ["gelu", "blend", "sum", "norm"]
    if requires_grad:
        assert names[-3:] == ["sum_backward", "blend_backward", "gelu_backward"]


def test_the_launch_lies_inside_its_range():
    x = torch.ones(1 << 22, requires_grad=True)
    lw.gelu(x)
    (launch,) = ranges_of(lambda: lw.gelu(x))
    assert launch.cpu_time_total > 100  # microseconds, in which no CPU moves 32 MB


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
@pytest.mark.parametrize(
    ("function", "name"), [(lambda x: blend(x, 1), "blend"), (lw.sqrt, "sqrt")]
)
def test_an_anomaly_names_the_operation(torch_device, function, name):
    x = torch.full((3,), -1.0, device=torch_device, requires_grad=True)
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=f"'{name}Backward'"):
        function(x).sum().backward()


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: torch.vmap(lambda row: blend(row, y))(x), "blend: .* vmap"),
        (lambda x, y: torch.vmap(lw.gelu)(x), "gelu: .* vmap"),
        (lambda x, y: torch.vmap(lw.relu_)(x * 1), "relu_: .* vmap"),
        (lambda x, y: torch.vmap(lw.sum)(x), "sum: .* vmap"),
        (lambda x, y: torch.vmap(lw.norm)(x), "norm: .* vmap"),
        (lambda x, y: torch.fx.symbolic_trace(lambda a: blend(a, y)), "blend: x .* torch.fx"),
        (lambda x, y: torch.fx.symbolic_trace(lambda a: lw.gelu([y, a])), r"x\[1\] .* torch.fx"),
        (lambda x, y: torch.fx.symbolic_trace(lambda a: lw.norm([y, a])), r"s\[1\] .* torch.fx"),
        (lambda x, y: blend((row for row in x), y), "blend: x is a generator, .* list or a tuple"),
        (lambda x, y: blend(x, "y"), "blend: y is a str, but a kernel takes no strings"),
        (lambda x, y: lw.gelu([x, "y"]), r"gelu: x\[1\] is a str, but a kernel takes no strings"),
        (lambda x, y: lw.norm([x, "y"]), r"norm: tensors\[1\] is a str, but a kernel takes no"),
    ],
)
def test_a_refusal_names_its_cause(torch_device, call, message, requires_grad):
    x, y = (leaf(shape, torch_device).requires_grad_(requires_grad) for shape in [(3, 4), (4,)])
    with pytest.raises((TypeError, NotImplementedError), match=message):
        call(x, y)


def test_the_backward_pass_refuses_batched_gradients(torch_device):
    x = leaf((3,), torch_device)
    with pytest.raises((TypeError, NotImplementedError), match=r"gelu_backward: .* vmap"):
        torch.autograd.grad(lw.gelu(x), x, torch.eye(3).to(x), is_grads_batched=True)
