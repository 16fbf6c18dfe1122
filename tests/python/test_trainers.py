"""Hugging Face's Trainer, Accelerate and Lightning train as they do with PyTorch's optimizer."""

import copy
import itertools
import math

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import MixedPrecision
from torch.testing import assert_close

import lanewise.torch as lt

STEPS, MAX_NORM = 8, 0.5
# The release checks run this one, which logs the next step's rate, and a norm only if it clips.
IS_OLDEST = transformers.__version__.startswith("4.47.")


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # which TrainingArguments may set
    yield
    reset_accelerate()


def reset_accelerate():
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def sequences():
    tokens = (torch.arange(8) + torch.arange(4 * STEPS)[:, None]) % 5
    return [{"input_ids": row, "labels": row} for row in tokens]


def give_scaler(accelerator):
    """Accelerate makes none on the CPU."""
    accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, 256, growth_interval=3)
    accelerator.native_amp = True
    accelerator.state._mixed_precision = "fp16"


def overflow_at(model, call):
    calls = iter(range(1000))
    model.lm_head.weight.register_hook(lambda g: g * math.inf if next(calls) == call else g)


def make_trainer(device, folder, scaled=False, given=None, **settings):
    reset_accelerate()
    arguments = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "warmup_steps": 2,
        "max_grad_norm": MAX_NORM,
        "logging_steps": 1,
        "save_steps": STEPS - 3,
        "disable_tqdm": True,
        "report_to": [],
        "use_cpu": device == "cpu",
    }
    arguments = transformers.TrainingArguments(folder, **arguments | settings)
    trainer = transformers.Trainer(
        tiny_model(), arguments, train_dataset=sequences(), **given or {}
    )
    if scaled:
        give_scaler(trainer.accelerator)
    return trainer


def log_of(trainer, **options):
    trainer.train(**options)
    lines = trainer.state.log_history[:STEPS]
    return torch.tensor([[x[key] for key in ("loss", "grad_norm", "learning_rate")] for x in lines])


def forbid_separate_passes(monkeypatch):
    def fail(*_, **__):
        raise AssertionError("the gradients were unscaled or clipped outside the step")

    monkeypatch.setattr(Accelerator, "clip_grad_norm_", fail)
    monkeypatch.setattr(lt.GradScaler, "unscale_", fail)


@pytest.mark.parametrize(("scaled", "max_norm"), [(False, MAX_NORM), (True, MAX_NORM), (False, 0)])
def test_trainer_follows_pytorch_and_resumes(torch_device, tmp_path, monkeypatch, scaled, max_norm):
    if IS_OLDEST and max_norm == 0:
        pytest.skip("there is no norm to compare")
    theirs, ours = (
        make_trainer(
            torch_device, tmp_path / name, scaled, max_grad_norm=max_norm, optim="adamw_torch"
        )
        for name in ("theirs", "ours")
    )
    for trainer in (theirs, ours) if scaled else ():
        overflow_at(trainer.model, 6)
    expected = log_of(theirs)
    forbid_separate_passes(monkeypatch)
    found = log_of(lt.fuse_step(ours))

    assert type(ours.optimizer.optimizer) is lt.AdamW
    assert expected[0, 1] > MAX_NORM
    assert expected[-1, 0] < 0.9 * expected[0, 0]
    tolerance = 1e-2 if scaled else 1e-4
    finite = [log.nan_to_num(-1, -1) for log in (found, expected)]
    assert_close(*finite, rtol=tolerance, atol=0)
    if scaled:
        assert not found[3, 1].isfinite()
        rates = found[2:4, 2] if IS_OLDEST else found[3:5, 2]
        assert rates[0] == rates[1], "a skipped step does not advance the schedule"
        assert type(ours.accelerator.scaler) is lt.GradScaler
        assert ours.accelerator.scaler.state_dict() == theirs.accelerator.scaler.state_dict()

    for name, rtol in ("ours", 1e-6), ("theirs", tolerance):
        resumed = make_trainer(torch_device, tmp_path / "again", scaled, max_grad_norm=max_norm)
        saved = tmp_path / name / f"checkpoint-{STEPS - 3}"
        log = log_of(lt.fuse_step(resumed), resume_from_checkpoint=str(saved))
        assert_close(log[-3:], found[-3:], rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("optim", "kind"),
    [
        ("adamw_bnb_8bit", lt.AdamW),
        ("adamw_torch_8bit", lt.AdamW),
        ("paged_lion_8bit", lt.Lion),
        ("rmsprop_bnb_8bit", lt.RMSprop),
    ],
)
def test_trainers_8_bit_choices_need_no_other_library(torch_device, tmp_path, optim, kind):
    if optim not in list(transformers.training_args.OptimizerNames):
        pytest.skip("an older Trainer")
    ours, resumed = (
        lt.fuse_step(make_trainer(torch_device, tmp_path, optim=optim, adam_beta2=0.95))
        for _ in range(2)
    )
    found = log_of(ours)
    optimizer = ours.optimizer.optimizer
    assert (type(optimizer), optimizer.state_bits) == (kind, 8)
    assert optimizer.param_groups[0].get("betas", (0.9, 0.95)) == (0.9, 0.95)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]
    assert found[-1, 0] < 0.9 * found[0, 0]
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{STEPS - 3}"))
    assert_close(resumed.model.state_dict(), ours.model.state_dict(), rtol=1e-6, atol=0)


def test_an_8_bit_choice_keeps_its_rounding_or_is_refused(tmp_path):
    def fused(**settings):
        return lt.fuse_step(make_trainer("cpu", tmp_path, **settings))

    trainer = fused(optim="adamw_8bit", optim_args="bf16_stochastic_round=True")
    trainer.create_optimizer()
    assert trainer.optimizer.rounding == "stochastic"
    with pytest.raises(ValueError, match="optim is 'ademamix_8bit', which lanewise does not have"):
        fused(optim="ademamix_8bit")


def test_trainer_in_float16_overflows_and_recovers(torch_device, tmp_path):
    def train(prepare):
        on_gpu = torch_device != "cpu"  # only there does `fp16` give a scaler
        settings = {"fp16": on_gpu, "max_steps": 24, "save_strategy": "no", "optim": "adamw_torch"}
        trainer = make_trainer(torch_device, tmp_path, scaled=not on_gpu, **settings)
        trainer.accelerator.scaler.set_growth_interval(2000)
        trainer.accelerator.scaler._init_scale = 2.0**26  # far too much for float16's gradients
        prepare(trainer).train()
        return trainer, trainer.state.log_history[:24]

    (theirs, expected), (ours, found) = train(lambda trainer: trainer), train(lt.fuse_step)
    overflowed = [not math.isfinite(line["grad_norm"]) for line in expected]
    assert overflowed[0] and 3 <= sum(overflowed) <= 16
    assert [not math.isfinite(line["grad_norm"]) for line in found] == overflowed
    assert [line["skipped_steps"] for line in found] == list(itertools.accumulate(overflowed))
    assert ours.accelerator.scaler.get_scale() == theirs.accelerator.scaler.get_scale()
    for key in "loss", "learning_rate":
        assert_close([x[key] for x in found], [x[key] for x in expected], rtol=1e-2, atol=0)
    assert found[-1]["loss"] < 0.9 * found[0]["loss"]


def test_trainers_log_counts_skips_and_its_norm_costs_no_pass(torch_device, tmp_path, monkeypatch):
    monkeypatch.setattr("lanewise.torch._accelerate.norm_of", pytest.fail)
    trainer = make_trainer(torch_device, tmp_path, max_steps=4)
    for call in 2, 6:
        overflow_at(trainer.model, call)
    lt.fuse_step(lt.fuse_step(trainer)).train()
    assert [line["skipped_steps"] for line in trainer.state.log_history[:4]] == [0, 1, 1, 2]


def test_trainer_takes_the_users_optimizer_or_options(torch_device, tmp_path):
    given = {"optimizer_cls_and_kwargs": (lt.Adam, {"lr": 1e-2})}
    for trainer, options, kind in [
        (make_trainer(torch_device, tmp_path, given=given, max_steps=1), {}, lt.Adam),
        (make_trainer(torch_device, tmp_path, max_steps=1), {"amsgrad": True}, lt.AdamW),
    ]:
        lt.fuse_step(lt.fuse_step(trainer), **options).train()
        optimizer = trainer.optimizer.optimizer
        assert (type(optimizer), optimizer.defaults["amsgrad"]) == (kind, bool(options))
        assert trainer.state.log_history[0]["grad_norm"] == optimizer.grad_norm.item()


@pytest.mark.parametrize("options", [{"rounding": "stochastic"}, {"master_weights": True}], ids=str)
def test_trainer_resumes_in_bfloat16_bit_for_bit(torch_device, tmp_path, options):
    def train(**start):
        trainer = make_trainer(torch_device, tmp_path)
        trainer.model.bfloat16()
        lt.fuse_step(trainer, **options).train(**start)
        return list(trainer.model.parameters())

    unbroken = train()
    resumed = train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{STEPS - 3}"))
    assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("optim", "kind"),
    [
        ("adamw_torch", lt.AdamW),
        ("adamw_torch_fused", lt.AdamW),
        ("sgd", lt.SGD),
        ("adagrad", lt.Adagrad),
        ("rmsprop", lt.RMSprop),
    ],
)
def test_trainers_own_choices_become_ours(torch_device, tmp_path, optim, kind):
    trainer = make_trainer(torch_device, tmp_path, optim=optim, max_steps=1, save_strategy="no")
    lt.fuse_step(trainer).train()
    assert type(trainer.optimizer.optimizer) is kind


def test_what_cannot_be_fused_is_refused(tmp_path):
    with pytest.raises(TypeError, match="fuse_step: target is a Linear"):
        lt.fuse_step(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="fuse_step: optim is 'adafactor'"):
        lt.fuse_step(make_trainer("cpu", tmp_path, optim="adafactor"))
    given = {"optimizer_cls_and_kwargs": (torch.optim.AdamW, {})}
    with pytest.raises(TypeError, match=r"optimizer is a torch\.optim\.adamw\.AdamW"):
        lt.fuse_step(make_trainer("cpu", tmp_path, given=given))
    with pytest.raises(TypeError, match="pass rounding to yours"):
        lt.fuse_step(Accelerator(cpu=True), rounding="stochastic")
    with pytest.warns(UserWarning, match="AdamW is not lanewise's"):
        lt.fuse_step(Accelerator(cpu=True)).prepare(torch.optim.AdamW(tiny_model().parameters()))


def accelerate_loop(device, library, fuse, first=0, last=STEPS, folder=None, clip=None):
    reset_accelerate()
    accelerator = Accelerator(cpu=device == "cpu")
    give_scaler(accelerator)
    if fuse == "before":
        lt.fuse_step(accelerator)
    model = tiny_model()
    overflow_at(model, 3 - first)
    optimizer = library.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    if fuse == "after":
        lt.fuse_step(accelerator)
    if first > 0:
        accelerator.load_state(folder)
    log = []
    for row in sequences()[first:last]:
        loss = model(**{key: x[None].to(accelerator.device) for key, x in row.items()}).loss
        accelerator.backward(loss)
        norm = accelerator.clip_grad_norm_(
            *(clip(model) if clip else (model.parameters(), MAX_NORM))
        )
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        log.append((loss.detach(), norm, schedule.get_last_lr()[0], optimizer.step_was_skipped))
    if last < STEPS:
        accelerator.save_state(folder)
    return torch.tensor([[float(x) for x in line] for line in log]).nan_to_num(-1, -1)


@pytest.mark.parametrize("fuse", ["before", "after"])
def test_accelerate_follows_pytorch_and_resumes(torch_device, tmp_path, monkeypatch, fuse):
    expected = accelerate_loop(torch_device, torch.optim, None)
    assert expected[:, 3].tolist() == [step == 3 for step in range(STEPS)]
    forbid_separate_passes(monkeypatch)
    parts = [
        accelerate_loop(torch_device, lt, fuse, *span, tmp_path) for span in [(0, 5), (5, STEPS)]
    ]
    assert_close(torch.cat(parts), expected, rtol=1e-2, atol=0)


@pytest.mark.parametrize(
    "clip", [lambda m: (m.parameters(), 0.1, math.inf), lambda m: (m.lm_head.parameters(), 0.1)]
)
def test_a_clip_that_the_step_cannot_do_is_left_to_accelerate(torch_device, clip):
    expected = accelerate_loop(torch_device, torch.optim, None, clip=clip)
    assert_close(
        accelerate_loop(torch_device, lt, "before", clip=clip), expected, rtol=1e-2, atol=0
    )


def accelerated_sgd(device, scaled):
    """One weight of 1 and a rate of 1, and a function that gives the weight a gradient."""
    accelerator = Accelerator(cpu=device == "cpu")
    if scaled:
        give_scaler(accelerator)
    model = torch.nn.ParameterList([torch.ones((), device=accelerator.device)])
    optimizer = lt.fuse_step(accelerator).prepare(lt.SGD(model.parameters(), lr=1))
    return accelerator, model, optimizer, lambda slope: accelerator.backward(model[0] * slope)


@pytest.mark.parametrize(("scaled", "unscales"), [(False, False), (True, False), (True, True)])
def test_a_loop_may_look_at_the_norm_before_it_steps(torch_device, scaled, unscales):
    accelerator, model, optimizer, backward = accelerated_sgd(torch_device, scaled)
    backward(4)
    if unscales:
        accelerator.unscale_gradients()
    norms = [accelerator.clip_grad_norm_(model.parameters(), x).item() for x in (0.5, 2)]
    assert norms == [4, 0.5]
    assert model[0].grad.item() == (1024 if scaled and not unscales else 4), "the step clips"
    optimizer.step()
    assert model[0].item() == pytest.approx(0.5, rel=1e-5)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("clears", ["wrapper", "optimizer", "model"])
def test_a_noted_limit_ends_with_its_gradients(torch_device, clears, set_to_none):
    accelerator, model, optimizer, backward = accelerated_sgd(torch_device, scaled=True)
    backward(math.inf)
    for _ in range(2):
        assert not accelerator.clip_grad_norm_(model.parameters(), 0.5).isfinite()
    owners = {"wrapper": optimizer, "optimizer": optimizer.optimizer, "model": model}
    owners[clears].zero_grad(set_to_none)
    backward(4)
    optimizer.step()
    assert model[0].item() == -3


def test_gradients_that_come_after_a_clip_are_not_clipped(torch_device):
    accelerator, model, optimizer, backward = accelerated_sgd(torch_device, scaled=True)
    backward(4)
    accelerator.clip_grad_norm_(model.parameters(), 0.5)
    backward(2)
    optimizer.step()
    assert model[0].item() == pytest.approx(-1.5, rel=1e-5)


def clip_by_value_too(accelerator, params, optimizer, clip):
    clip()
    accelerator.clip_grad_value_(params, 0.7)
    optimizer.step()


def clip_a_part_too(accelerator, params, optimizer, clip):
    clip()
    accelerator.clip_grad_norm_(params[1:], 0.5)
    optimizer.step()


def clip_before_a_hook(accelerator, params, optimizer, clip):
    clip()
    optimizer.optimizer.register_step_pre_hook(
        lambda *_: torch.nn.utils.clip_grad_value_(params, 0.7)
    )
    optimizer.step()


def clip_before_a_closure(accelerator, params, optimizer, clip):
    clip()
    optimizer.step(lambda: accelerator.backward(params[0] * 5))


def clip_in_a_closure(accelerator, params, optimizer, clip):
    optimizer.step(clip)


def step_past_the_wrapper(accelerator, params, optimizer, clip):
    clip()
    optimizer.optimizer.step()


@pytest.mark.parametrize(
    ("loop", "scaled"),
    [
        (clip_by_value_too, False),
        (clip_a_part_too, False),
        (clip_before_a_hook, False),
        (clip_before_a_hook, True),
        (clip_before_a_closure, False),
        (clip_in_a_closure, False),
        (step_past_the_wrapper, False),
    ],
)
def test_a_clip_keeps_its_place_among_the_users_calls(torch_device, loop, scaled):
    def train(library):
        reset_accelerate()
        accelerator = Accelerator(cpu=torch_device == "cpu")
        if scaled:
            give_scaler(accelerator)
        if library is lt:
            lt.fuse_step(accelerator)
        params = [torch.ones((), device=accelerator.device, requires_grad=True) for _ in range(2)]
        optimizer = accelerator.prepare(library.SGD(params, lr=1))
        accelerator.backward(3 * params[0] + 4 * params[1])
        loop(accelerator, params, optimizer, lambda: accelerator.clip_grad_norm_(params, 1.0))
        return params

    assert_close(train(lt), train(torch.optim))


WRAPPERS = {
    "Lightning": LightningOptimizer,
    "Fabric": lambda optimizer: lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer),
    "Accelerate": lambda optimizer: lt.fuse_step(Accelerator(cpu=True)).prepare(optimizer),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapper_shows_and_changes_the_real_optimizer(wrap):
    param = torch.ones(4, dtype=torch.bfloat16)
    real = lt.AdamW([param], max_grad_norm=1.0, master_weights=True)
    wrapper = wrap(real)
    param.grad = torch.ones_like(param)
    real.step()
    assert (wrapper.grad_norm.item(), wrapper.max_grad_norm, wrapper.master_weights) == (2, 1, True)
    saved = copy.deepcopy(wrapper.state_dict())

    real.step()
    param.grad.fill_(math.inf)
    real.step()
    assert (wrapper.step_skipped.item(), wrapper.skipped_steps.item()) == (1, 1)
    wrapper.max_grad_norm = 3.0
    wrapper.load_state_dict(saved)
    assert (real.max_grad_norm, real.state[param]["step"].item()) == (3, 1)


class Language(lightning.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        self.model, self.make_optimizer, self.losses = tiny_model(), make_optimizer, []

    def training_step(self, batch, _):
        loss = self.model(**batch).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scaled", [False, True])
def test_lightning_follows_pytorch_and_resumes(torch_device, tmp_path, monkeypatch, scaled):
    kind, saved = torch.device(torch_device).type, tmp_path / "saved.ckpt"

    def fit(make_optimizer, scaler, epochs, resume=None, **options):
        plugins = [MixedPrecision("16-mixed", kind, scaler(kind, 256))] if scaled else []
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(
            accelerator=kind, devices=1, max_epochs=epochs, plugins=plugins, **quiet, **options
        )
        module = Language(make_optimizer)
        trainer.fit(module, torch.utils.data.DataLoader(sequences(), STEPS), ckpt_path=resume)
        trainer.save_checkpoint(saved)
        return module.losses

    def fused(parameters):
        return lt.AdamW(parameters, 1e-2, max_grad_norm=MAX_NORM, fused=True)

    theirs = torch.amp.GradScaler
    expected = fit(lambda p: torch.optim.AdamW(p, 1e-2), theirs, 2, gradient_clip_val=MAX_NORM)
    drop_in = fit(lambda p: lt.AdamW(p, 1e-2), theirs, 2, gradient_clip_val=MAX_NORM)
    forbid_separate_passes(monkeypatch)
    in_two_parts = fit(fused, lt.GradScaler, 1) + fit(fused, lt.GradScaler, 2, saved)
    assert expected[-1] < 0.9 * expected[0]
    assert_close([drop_in, in_two_parts], [expected] * 2, rtol=1e-3 if scaled else 1e-5, atol=0)
