"""What only a GPU can show: streams, running ahead of the device, graphs and launch counts."""

import numpy as np
import pytest
import torch

import lanewise as lw
import lanewise.torch as lt
from support import TRAINABLE, assert_same_bits, put, scalar

SIZES = [0, 1, 33, 9000, 70001, *range(2, 40)]


@pytest.fixture
def cuda(torch_device):
    if torch_device == "cpu":
        pytest.skip("needs a CUDA device")
    with torch.cuda.device(torch_device):
        yield torch_device


def keep_busy(cycles=500_000_000):
    """Holds the current stream for far longer than the host needs to queue what follows."""
    torch.cuda._sleep(cycles)


class Training:
    def __init__(self, device, sizes=SIZES, groups=2, lr=1e-2):
        generator = torch.Generator().manual_seed(1)
        self.params = [torch.randn(n, generator=generator).to(device) for n in sizes]
        self.base = [torch.randn(n, generator=generator).to(device) for n in sizes]
        for param, base in zip(self.params, self.base, strict=True):
            param.grad = base.clone()
        parts = [{"params": self.params[k::groups], "weight_decay": k / 100} for k in range(groups)]
        self.optimizer = lt.AdamW(parts, lr=lr, max_grad_norm=1.0)
        self.scaler = lt.GradScaler(device.split(":")[0], init_scale=64.0, growth_interval=5)
        self.scaler.scale(torch.ones((), device=device))

    def refill(self, factor):
        for param, base in zip(self.params, self.base, strict=True):
            torch.mul(base, factor, out=param.grad)

    def step(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def bits(self):
        state = [x for param in self.params for x in self.optimizer.state[param].values()]
        tensors = [*self.params, *state, self.optimizer.grad_norm, self.scaler._scale]
        return [tensor.cpu().numpy().tobytes() for tensor in tensors]


def test_a_step_runs_on_the_callers_stream(cuda):
    expected, found = Training("cpu"), Training(cuda)
    for training in (expected, found):
        training.refill(1.0)
        training.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for training in (expected, found):
            keep_busy(100_000_000)  # on any other stream the step would see the old gradients
            training.refill(-3.0)
            training.step()
    torch.cuda.synchronize()
    assert found.bits() == expected.bits()


def test_norms_on_two_streams_do_not_share_scratch(cuda):
    lists = [
        [torch.full((n,), value, device=cuda) for n in (1 << 22, 5, 77)] for value in (1.0, 2.0)
    ]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    lw.norm(lists[0], 1)
    torch.cuda.synchronize()
    norms = []
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            if turn < 2:
                keep_busy(50_000_000)
            norms.append(lw.norm(lists[turn % 2], 1))
    torch.cuda.synchronize()
    count = (1 << 22) + 82
    assert [norm.item() for norm in norms] == [count, 2 * count] * 20


def fused_step(training):
    training.step()


def step_in_parts(training):
    training.scaler.unscale_(training.optimizer)
    lt.clip_grad_norm_(training.params, 1.0)
    training.step()


@pytest.mark.parametrize("step", [fused_step, step_in_parts])
def test_the_host_never_waits_for_the_device(cuda, step):
    training = Training(cuda)
    for _ in range(2):  # compiling and loading kernels may wait
        step(training)
    keep_busy()
    slept = torch.cuda.current_stream().record_event()
    for _ in range(3):
        step(training)
    assert not slept.query()
    torch.cuda.synchronize()


def test_queued_steps_each_read_their_own_gradients(cuda):
    def train(device):
        training, held = Training(device), []
        for step in range(100):
            if step == 2 and device != "cpu":
                keep_busy()
            # Holding some for a while sends the next ones to other addresses.
            held = [*held[-(step % 3 + 1) :], [param.grad for param in training.params]]
            factor = np.inf if step % 17 == 5 else step - 40.5
            for param, base in zip(training.params, training.base, strict=True):
                param.grad = base * factor
            training.step()
        return training.bits()

    assert train(cuda) == train("cpu")


def test_lists_that_take_turns_each_get_their_own_addresses_and_numbers(cuda):
    """Their tables stay on the device: some of one size, more than are kept, and one too large."""

    @lw.kernel
    def shifted(x, *, by):
        return x + by

    lengths = [20, 20, 21, 22, 23, 24, 3000]
    lists = [list(torch.zeros(n, 4, device=cuda)) for n in lengths]
    sums, streams = [0.0] * len(lists), [torch.cuda.current_stream(), torch.cuda.Stream()]
    generator = np.random.default_rng(0)
    for turn in range(300):
        k, by = generator.integers(len(lists)), float(generator.integers(1, 3))
        stream, other = streams[:: 1 if generator.random() < 0.8 else -1]
        stream.wait_stream(other)
        with torch.cuda.stream(stream):
            if turn % 50 == 10:
                keep_busy(20_000_000)
            shifted(lists[k], by=by, out=lists[k])
        sums[k] += by
    torch.cuda.synchronize()
    assert [torch.stack(each).unique().tolist() for each in lists] == [[x] for x in sums]


def captured(training):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        training.step()
    return graph


def test_a_replayed_step_uses_the_new_scale_and_learning_rate(cuda):
    rates = [torch.tensor(1e-2, device=cuda) for _ in range(2)]
    eager, replayed = (Training(cuda, lr=lr) for lr in rates)
    eager.step()
    replayed.step()
    graph = captured(replayed)

    def step_both(factor):
        eager.refill(factor)
        replayed.refill(factor)
        eager.step()
        graph.replay()

    step_both(1.0)
    norm_before = replayed.optimizer.grad_norm.item()
    step_both(np.inf)
    assert (replayed.optimizer.step_skipped.item(), replayed.scaler.get_scale()) == (1, 32)
    step_both(1.0)
    assert replayed.optimizer.step_skipped.item() == 0
    assert replayed.optimizer.grad_norm.item() == 2 * norm_before
    assert replayed.bits() == eager.bits()

    before = [param.clone() for param in replayed.params]
    for lr in rates:
        lr.zero_()
    step_both(2.0)
    assert all(map(torch.equal, replayed.params, before))
    assert replayed.optimizer.state[replayed.params[1]]["step"].item() == 4
    assert replayed.bits() == eager.bits()


def test_eager_steps_between_replays_leave_the_graph_as_it_was(cuda):
    expected, found = Training("cpu"), Training(cuda)
    expected.step()
    found.step()
    graph = captured(found)
    static = [param.grad for param in found.params]
    for step in range(8):
        replays = step % 2 == 0
        for param, grad in zip(found.params, static, strict=True):
            param.grad = grad if replays else torch.empty_like(grad)
        for training in (expected, found):
            training.refill(step - 2.5)
        expected.step()
        (graph.replay if replays else found.step)()
    assert found.bits() == expected.bits()


def device_events_of_a_step(training):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        training.step()
        torch.cuda.synchronize()
    return [e.name for e in profile.events() if e.device_type.name == "CUDA"]


def count_kernels(training):
    for _ in range(2):
        training.step()
    on_device = device_events_of_a_step(training)
    return sum(not name.startswith(("Memcpy", "Optimizer.step")) for name in on_device)


def test_a_step_uploads_only_the_tables_that_have_changed(cuda):
    def count_uploads():
        return sum(name.startswith("Memcpy") for name in device_events_of_a_step(training))

    training = Training(cuda)
    for _ in range(3):
        training.step()
    assert count_uploads() == 0
    training.optimizer.param_groups[0]["lr"] /= 2
    assert count_uploads() == 1


def test_launches_do_not_grow_with_the_list_or_the_groups(cuda):
    cases = [(4, 1), (2000, 1), (2000, 50)]
    counts = [count_kernels(Training(cuda, [100] * n, groups)) for n, groups in cases]
    assert len(set(counts)) == 1, counts
    assert 3 <= counts[0] <= 5


def test_mixed_devices_are_refused(cuda):
    grads = [torch.ones(3, device=cuda), torch.ones(3)]
    with pytest.raises(ValueError, match=rf"grads\[1\] is on cpu, but grads\[0\] is on {cuda}"):
        lw.unscale_(grads, torch.zeros((), device=cuda), 2.0)
    with pytest.raises(ValueError, match=rf"found_inf is on cpu, but grads is on {cuda}"):
        lw.unscale_(grads[0], torch.zeros(()), 2.0)
    assert [grad.tolist() for grad in grads] == [[1, 1, 1]] * 2


def test_state_on_another_device_is_refused(cuda):
    param = torch.ones(3, device=cuda)
    param.grad = torch.ones_like(param)
    optimizer = lt.Adam([param])
    optimizer.step()
    before = param.clone()
    optimizer.state[param]["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match=r"exp_avg\[0\] is on cpu"):
        optimizer.step()
    assert torch.equal(param, before)


def test_parameters_on_two_devices_share_the_norm_and_the_skip(cuda):
    def train(devices):
        params = [torch.linspace(-1, 1, 50).to(device) for device in devices]
        optimizer = lt.AdamW(params, lr=0.1, eps=0.1, max_grad_norm=1.0)
        scaler = lt.GradScaler("cuda", init_scale=8.0)
        scaler.scale(torch.ones((), device=cuda))
        history = []
        for values in [(3, 40), (np.inf, 1), (1, np.nan), (0.01, -0.02), (-9, 2)]:
            for param, value in zip(params, values, strict=True):
                param.grad = torch.full_like(param, value)
            scaler.step(optimizer)
            scaler.update()
            skipped = optimizer.step_skipped.item()
            history += [skipped, scaler.get_scale(), 0 if skipped else optimizer.grad_norm.item()]
        return [*history, *(x for param in params for x in param.tolist())]

    expected = train([cuda, cuda])
    assert expected[0:15:3] == [0, 1, 1, 0, 0]
    for devices in ([cuda, "cpu"], ["cpu", cuda]):
        np.testing.assert_allclose(train(devices), expected, rtol=1e-5, atol=1e-6)


def test_clipping_spans_devices(cuda):
    params = [torch.zeros(1, device=cuda), torch.zeros(1)]
    for param, value in zip(params, (3.0, 4.0), strict=True):
        param.grad = torch.full_like(param, value)
    assert lt.clip_grad_norm_(params, 1.0).item() == 5
    assert [param.grad.item() for param in params] == pytest.approx([0.6, 0.8], rel=1e-5)


def test_a_checkpoint_moves_between_devices(cuda):
    first, second = Training("cpu"), Training(cuda)
    first.step()
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.scaler.load_state_dict(first.scaler.state_dict())
    for to, param in zip(second.params, first.params, strict=True):
        to.copy_(param)
    first.step()
    second.step()
    assert second.bits() == first.bits()


@pytest.mark.parametrize("dtype", TRAINABLE)
def test_a_tensor_goes_there_and_back(cuda, dtype):
    values = np.arange(24).astype(dtype).reshape(2, 3, 4).transpose(2, 0, 1)
    tensor = put(values, cuda)
    assert (tensor.device, tensor.strides) == (cuda, (1, 12, 4))
    assert_same_bits(tensor.numpy(), values)
    assert_same_bits(lw.asarray(tensor, device="cpu").numpy(), values)


def test_memory_is_shared_with_pytorch_both_ways(cuda):
    theirs = torch.arange(6.0, device=cuda)
    ours = lw.asarray(theirs)
    lw.unscale_(ours, scalar(0, cuda), 2.0)
    back = torch.from_dlpack(ours)
    assert back.data_ptr() == theirs.data_ptr()
    assert back.tolist() == [0, 2, 4, 6, 8, 10]
    assert lw.norm([theirs]).device == theirs.device


def test_swiglu_backward_twice_over_rows_beyond_32_bit_offsets(cuda):
    rows, half = 80000, 18432
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB on the device")
    joint = torch.ones(rows, 2 * half, dtype=torch.float16, device=cuda)
    joint[:, half:] = 2
    y = lw.swiglu(joint.requires_grad_())
    incoming = torch.ones(half, dtype=torch.float16, device=cuda).expand_as(y)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(y, joint, incoming, retain_graph=True)
        for extreme in gradient.amin(0), gradient.amax(0):
            assert extreme[:half].unique().tolist() == pytest.approx([1.8553], abs=1e-3)
            assert extreme[half:].unique().tolist() == pytest.approx([0.7311], abs=1e-3)
        del gradient
    del joint, y
    torch.cuda.empty_cache()
