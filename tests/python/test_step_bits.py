"""The whole step gives one answer, wherever and however it runs."""

import pytest
import torch

import lanewise as lw
import lanewise.torch as lt

SHAPES = [(0,), (1,), (33,), (64, 3, 7, 7), (300, 500), (8193,)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def train(device, dtype, fused=True, steps=100):
    generator = torch.Generator().manual_seed(5)

    def random(shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    params = [random(shape).to(dtype).to(device) for shape in SHAPES]
    base = [random(shape) for shape in SHAPES]
    groups = [{"params": params[:3], "weight_decay": 0}, {"params": params[3:], "lr": 3e-3}]
    optimizer = lt.AdamW(groups, max_grad_norm=200.0 if fused else None)
    scaler = lt.GradScaler(device.split(":")[0], init_scale=100.0, growth_interval=7)
    scaler.scale(torch.ones((), device=device))
    for step in range(steps):
        for param, grad in zip(params, base, strict=True):
            grad = grad.roll(step) * (step % 5 / 4 * scaler.get_scale())
            param.grad = grad.to(dtype).to(device)
        if step % 13 == 3:
            params[4].grad[7, 7] = torch.inf
        if not fused:
            scaler.unscale_(optimizer)
            lt.clip_grad_norm_(params, 200.0)
        scaler.step(optimizer)
        scaler.update()
    state = [value for param in params for value in optimizer.state[param].values()]
    assert 0 < state[0] < steps
    everything = [*params, *state, torch.tensor(scaler.get_scale())]
    return [tensor.cpu().flatten().view(torch.uint8).numpy().tobytes() for tensor in everything]


@pytest.mark.parametrize("dtype", DTYPES)
def test_threads_simd_targets_and_devices_agree(dtype, torch_device, cpu_settings):
    lw.set_num_threads(1)
    expected = train("cpu", dtype)
    if torch_device != "cpu":
        assert train(torch_device, dtype) == expected
        return
    for target, threads in zip(lw.simd_targets(), [16, 3, 2], strict=False):
        lw.set_simd_target(target)
        lw.set_num_threads(threads)
        assert train("cpu", dtype) == expected, (target, threads)


def test_the_fused_step_equals_its_parts_in_turn(torch_device):
    assert train(torch_device, torch.float32) == train(torch_device, torch.float32, fused=False)
