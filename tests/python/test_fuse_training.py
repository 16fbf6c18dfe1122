"""Fused models follow their unfused loss under Trainer and TRL, and a pretrained one does too."""

import copy
from pathlib import Path

import pytest
import torch
import transformers

import lanewise.torch as lt
from test_trainers import fresh_accelerate, make_trainer, reset_accelerate, sequences  # noqa: F401
from tiny_models import steps_of, tiny

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def logged(trainer):
    """Of each step, the loss and the gradient's norm."""
    trainer.train()
    history = trainer.state.log_history
    return [entry[name] for entry in history if "loss" in entry for name in ("loss", "grad_norm")]


def watch_steps(model):
    seen = set()
    model.model.register_forward_hook(lambda m, x, y: seen.update(steps_of(y[0])))
    return seen


@pytest.mark.parametrize(
    "settings",
    [{}, {"bf16": True}, {"gradient_checkpointing": True}, {"label_smoothing_factor": 0.2}],
    ids=str,
)
def test_trainer(settings, torch_device, tmp_path):
    """It accumulates, so the loss is given num_items_in_batch."""
    expected = logged(make_trainer(torch_device, tmp_path, **settings))
    trainer = make_trainer(torch_device, tmp_path, **settings)
    assert "linear_cross_entropy" in lt.fuse(trainer.model).fused
    lt.fuse_step(trainer)
    seen = watch_steps(trainer.model)
    assert logged(trainer) == pytest.approx(expected, rel=3e-2 if "bf16" in settings else 1e-3)
    assert {"rms_normBackward", "ropeBackward", "swigluBackward"} <= seen
    assert trainer.predict(sequences()[:2]).predictions.shape == (2, 8, 32)


def test_a_model_that_accelerate_has_wrapped_can_be_copied_and_unfused(tmp_path):
    trainer = make_trainer("cpu", tmp_path, bf16=True, max_steps=1)
    lt.fuse(trainer.model)
    trainer.train()
    model, inputs = trainer.model.train(), {k: x[None] for k, x in sequences()[0].items()}
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    assert twin(**inputs).loss.item() == pytest.approx(torch.tensor(32.0).log().item())
    assert twin(**inputs).logits is None
    lt.unfuse(model)
    assert model(**inputs).logits is not None


@pytest.mark.parametrize("when", ["before", "after"])
def test_trls_trainer_keeps_its_own_head(when, torch_device, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(k): k for k in range(96)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2"
    )
    data = datasets.Dataset.from_list(
        [{"input_ids": (x["input_ids"] + 3).tolist()} for x in sequences()]
    )

    def make(model):
        reset_accelerate()
        settings = {"max_steps": 4, "learning_rate": 1e-2, "logging_steps": 1, "bf16": False}
        arguments = trl.SFTConfig(
            str(tmp_path), use_cpu=torch_device == "cpu", report_to=[], **settings
        )
        return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)

    expected, model = logged(make(tiny("qwen3"))), tiny("qwen3")
    if when == "before":
        lt.fuse(model)
    trainer = make(model)
    if when == "after":
        lt.fuse(model)
    seen = watch_steps(model)
    assert logged(trainer) == pytest.approx(expected, rel=1e-3)
    assert {"rms_normBackward", "ropeBackward", "swigluBackward"} <= seen


def test_a_pretrained_model_fine_tunes_as_it_does_unfused(torch_device):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {PRETRAINED}: {error}")
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    words = " ".join(reversed(text.split()))  # which it cannot know by heart
    tokens = tokenizer(words, return_tensors="pt").input_ids[:, :32].to(torch_device)

    def losses(model):
        optimizer, found = lt.AdamW(model.to(torch_device).train().parameters(), 5e-5), []
        for _ in range(3):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found

    expected = losses(copy.deepcopy(model))
    report = lt.fuse(model)
    counts = {kind: len(names) for kind, names in report.fused.items()}
    assert counts == {"rms_norm": 61, "linear_cross_entropy": 1} | dict.fromkeys(
        ["gated activation", "rope", "residual"], 30
    )
    assert losses(model) == pytest.approx(expected, rel=1e-3)
    assert expected[-1] < 0.8 * expected[0]
