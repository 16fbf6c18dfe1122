"""lt.fuse on Transformers' models. Each is compared with its unfused twin."""

import copy
import inspect
import io
import re
from collections import Counter

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

import lanewise.torch as lt
from lanewise.torch._fuse.rope import Rope
from tiny_models import (
    VOCABULARY,
    assert_agree,
    assert_trains_as,
    batch,
    loss_and_gradients,
    steps_of,
    tiny,
)

#: The backward steps of each of the two layers.
THROUGHOUT = {
    "llama": {"rms_norm": 2, "swiglu": 1, "rope": 2},
    "mistral": {"rms_norm": 2, "swiglu": 1, "rope": 2},
    "qwen2": {"rms_norm": 2, "swiglu": 1, "rope": 2},
    "qwen3": {"rms_norm": 4, "swiglu": 1, "rope": 2},
    "gemma2": {"rms_norm": 4, "geglu": 1, "rope": 2},
    "gemma3_text": {"rms_norm": 6, "geglu": 1, "rope": 2},
    "phi3": {"rms_norm": 2, "swiglu": 1, "rope": 2},
    "gpt2": {"layer_norm": 2, "gelu": 1},
    "cohere": {"layer_norm": 1, "swiglu": 1, "rope": 2},
    "glm": {"rms_norm": 2, "swiglu": 1, "rope": 2},
}


def pair(family="llama", device="cpu", keep_logits=False, **options):
    theirs = tiny(family, device, **options)
    ours = copy.deepcopy(theirs)
    lt.fuse(ours, keep_logits)
    return ours, theirs


def our_steps(model, inputs):
    """Ours have lower-case names, and PyTorch's do not."""
    names = (name.removesuffix("Backward") for name in steps_of(model(**inputs).loss))
    return Counter(name for name in names if name.islower() and "entropy" not in name)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


def head_is_skipped(model, inputs):
    """Whether a forward takes its loss with no call of the head that gives logits."""
    weight, linear, used = model.get_output_embeddings().weight, nn.functional.linear, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            nn.functional, "linear", lambda x, w, b=None: used.append((x, w)) or linear(x, w, b)
        )
        model(**inputs)
    # The fused loss takes its own products of rows, without the batch's axis.
    return not any(w is weight and x.ndim == 3 for x, w in used)


@pytest.mark.parametrize("family", THROUGHOUT)
def test_these_families_are_fused_throughout(family, torch_device):
    theirs, inputs = tiny(family, torch_device), batch(torch_device)
    ours = copy.deepcopy(theirs)
    report = lt.fuse(ours)
    assert report.unfused == {}
    assert report.fused["linear_cross_entropy"] == [""]
    assert len(report.fused.get("residual", [])) == 2 * ("rms_norm" in THROUGHOUT[family])
    assert_trains_as(ours, theirs, inputs)
    expected = {name: 2 * n + name.endswith("norm") for name, n in THROUGHOUT[family].items()}
    assert our_steps(ours, inputs) == expected
    assert ours(**inputs).logits is None
    assert head_is_skipped(ours, inputs)
    assert not head_is_skipped(theirs, inputs)


def test_the_report():
    model = tiny("llama")
    model.model.norm.forward = lambda x: x
    report = lt.fuse(model)
    assert report.fused["rope"] == [f"model.layers.{k}.self_attn" for k in (0, 1)]
    assert list(report.unfused) == ["model.norm"]
    assert str(report).splitlines() == [
        "Fused: 1 linear_cross_entropy, 2 rope, 2 gated activation, 4 rms_norm, 2 residual",
        "Not fused: 1 LlamaRMSNorm: something else has replaced its forward",
        "In training mode with labels, outputs.logits is None. keep_logits=True keeps them.",
    ]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 0.7}),
        ("granite", {"logits_scaling": 0.3}),
        ("phi", {}),  # a head with a bias
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("llama", {"tie_word_embeddings": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
)
def test_options_of_a_configuration(family, options):
    ours, theirs = pair(family, **options)
    assert_trains_as(ours, theirs, batch())
    assert head_is_skipped(ours, batch())
    assert our_steps(ours, batch())["rope"] == 4


def test_a_soft_cap_that_is_changed_later_is_followed():
    ours, theirs = pair("gemma2")
    for cap in 0.5, None:
        ours.config.final_logit_softcapping = theirs.config.final_logit_softcapping = cap
        assert_trains_as(ours, theirs, batch())


LABELS = batch()["labels"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": LABELS.flip(1)},
        {"shift_labels": LABELS.flatten()},
        {"labels": LABELS.clamp(min=5), "ignore_index": 5},
        {"labels": LABELS[:, -4:], "logits_to_keep": 4},
        {"labels": LABELS[:, 5:8], "logits_to_keep": torch.tensor([0, 9, 4])},
        {"attention_mask": (LABELS >= 0).long()},
        {"position_ids": torch.arange(24).view(2, 12) * 2, "attention_mask": LABELS != 0},
        {"input_ids": None, "inputs_embeds": torch.linspace(-9, 9, 768).sin().view(2, 12, 32)},
        {"return_dict": False},
        {"output_hidden_states": True, "use_cache": True},
    ],
    ids=lambda arguments: ", ".join(arguments),
)
def test_every_argument_keeps_its_meaning(arguments):
    (ours, theirs), inputs = pair(), batch() | arguments
    assert_trains_as(ours, theirs, inputs)
    assert head_is_skipped(ours, inputs)
    found, expected = ours(**inputs), theirs(**inputs)
    if isinstance(expected, tuple):
        assert (len(found), found[1]) == (len(expected), None)
    else:
        assert list(found) == [key for key in expected if key != "logits"]
        assert_close(found.hidden_states, expected.hidden_states)


def test_labels_may_be_positional_and_the_signature_stays():
    ours, theirs = pair()
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    names = list(inspect.signature(theirs.forward).parameters)
    arguments = [batch().get(name) for name in names[: names.index("labels") + 1]]
    assert ours(*arguments).logits is None
    assert_close(ours(*arguments).loss, theirs(*arguments).loss)


def test_labels_of_another_shape_raise_the_models_own_error():
    for model in pair():
        with pytest.raises(ValueError, match="batch_size"):
            model(**batch() | {"labels": LABELS[:, 1:]})


@pytest.mark.parametrize("case", ["keep_logits", "evaluation", "no labels"])
def test_logits_are_there_when_they_should_be(case):
    (ours, theirs), inputs = pair("gemma2", keep_logits=case == "keep_logits"), batch()
    if case == "no labels":
        del inputs["labels"]
    found, expected = (model.train(case != "evaluation")(**inputs) for model in (ours, theirs))
    assert_close((found.logits, found.loss), (expected.logits, expected.loss))
    if case != "no labels":
        assert "LogSoftmaxBackward0" not in steps_of(found.loss)
        assert_trains_as(ours, theirs, inputs)


class Stepping(transformers.LlamaForCausalLM):
    """Does something between its head and its loss."""

    def forward(self, input_ids, labels=None, **kwargs):
        logits = self.step(self.lm_head(self.model(input_ids).last_hidden_state))
        loss = self.loss_function(logits, labels, VOCABULARY) + self.penalty(logits)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    step = staticmethod(lambda logits: logits)
    penalty = staticmethod(lambda logits: 0)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "change",
    [
        {"step": lambda z: z.clamp(-0.5, 0.5)},
        {"step": lambda z: z + torch.arange(VOCABULARY, device=z.device)},
        {"step": lambda z: torch.tanh(torch.tanh(z * 3) * 2)},
        {"step": lambda z: 5 * torch.tanh(z.float() / 0.5)},
        {"step": lambda z: z * -2},
        {"step": lambda z: z.mul_(2)},
        {"penalty": lambda z: z.logsumexp(-1).square().mean()},
    ],
    ids=["clamp", "bias", "two caps", "scale and cap", "negated", "in place", "z-loss"],
)
def test_a_step_between_the_head_and_the_loss_is_kept(change, when, torch_device):
    theirs = Stepping(tiny("llama").config).to(torch_device)
    ours = copy.deepcopy(theirs)
    if when == "after":
        assert "linear_cross_entropy" in lt.fuse(ours).fused
    for model in ours, theirs:
        vars(model).update(change)
    if when == "before":
        lt.fuse(ours)
    assert_trains_as(ours, theirs, batch(torch_device))


def test_a_function_of_the_logits_keeps_its_gradient_or_raises():
    theirs = Stepping(tiny("llama").config)
    ours = copy.deepcopy(theirs)
    lt.fuse(ours)
    ours.step = theirs.step = Reversed.apply
    with pytest.raises(RuntimeError, match="keep_logits=True"):
        ours(**batch())
    assert "All the logits are computed" in str(lt.fuse(ours))
    assert_trains_as(ours, theirs, batch())


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_users_loss_function_stays(when):
    def smoothed(logits, labels, vocab_size, **_):
        flat = logits.view(-1, vocab_size), labels.view(-1)
        return nn.functional.cross_entropy(*flat, label_smoothing=0.3)

    ours, theirs = pair()
    ours.loss_function = theirs.loss_function = smoothed
    if when == "before":
        assert "" in lt.fuse(ours).unfused
    assert_trains_as(ours, theirs, batch())


def test_an_option_of_a_users_loss_function_is_not_dropped():
    ours, theirs = pair()
    plain = theirs.loss_function

    def scaled(logits, labels, vocab_size, gain=None, **kwargs):
        loss = plain(logits, labels, vocab_size, **kwargs)
        return loss if gain is None else gain * loss

    ours.loss_function = theirs.loss_function = scaled
    assert "linear_cross_entropy" in lt.fuse(ours).fused
    assert_trains_as(ours, theirs, batch() | {"gain": 3.0})


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "name", ["lm_head", "norm", "act_fn", "up_proj", "k_norm", "q_proj", "post_attention_layernorm"]
)
def test_a_hook_sees_and_changes_what_it_did(name, when, torch_device):
    ours, theirs = pair("qwen3", torch_device)
    name = next(each for each, _ in ours.named_modules() if f".{each}".endswith(f".{name}"))
    for model in ours, theirs:
        model.get_submodule(name).register_forward_hook(lambda m, x, y: y.roll(1, -1))
    if when == "before":
        lt.fuse(ours)
    assert_trains_as(ours, theirs, batch(torch_device))


def test_attributes_that_are_set_during_a_forward_stay():
    class Counting(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            self.by_the_forward = len(input_ids)
            return super().forward(input_ids, labels=labels)

    model = Counting(tiny("llama").config)
    model.by_a_hook = 0
    model.model.register_forward_hook(lambda *_: setattr(model, "by_a_hook", 1))
    lt.fuse(model)
    assert "LogSoftmaxBackward0" not in steps_of(model(**batch()).loss)
    assert (model.by_the_forward, model.by_a_hook) == (2, 1)


def test_a_rope_that_is_patched_later_is_called(monkeypatch):
    ours, theirs = pair()
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (2 * q, k))
    assert_trains_as(ours, theirs, batch())
    assert "apply_rotary_pos_emb" in str(lt.fuse(ours))
    assert_trains_as(ours, theirs, batch())


def test_tables_that_broadcast_a_key_still_do():
    original = modeling_llama.apply_rotary_pos_emb
    shapes = (2, 3, 5, 8), (1, 3, 5, 8), (2, 5, 8), (2, 5, 8)
    given = [torch.randn(shape) for shape in shapes]
    torch.testing.assert_close(Rope(original)(*given), original(*given))


def test_a_patch_of_every_linear_layer_reaches_the_head(monkeypatch):
    unfused, model = tiny("llama"), tiny("llama")
    lt.fuse(model)
    forward = torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: forward(self, x).tanh())
    assert_trains_as(model, unfused, batch())


def test_each_model_and_each_copy_keeps_to_itself(torch_device):
    (ours, theirs), inputs = pair(device=torch_device), batch(torch_device)
    before = loss_and_gradients(ours, inputs)
    assert not our_steps(theirs, inputs)
    twin, other = copy.deepcopy(ours), copy.deepcopy(theirs)
    for parameter in (*twin.parameters(), *other.parameters()):
        parameter.data.mul_(1.5)
    assert_trains_as(twin, other, inputs)
    assert our_steps(twin, inputs) == our_steps(ours, inputs)
    lt.unfuse(twin)
    assert_close(loss_and_gradients(ours, inputs), before, rtol=0, atol=0)


def test_unfuse_leaves_no_trace_and_checkpoints_never_change(tmp_path):
    ours, theirs = pair()
    lt.fuse(ours)  # twice
    ours(**batch())
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for name, model in ("ours", ours), ("theirs", theirs):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "theirs").iterdir():
        assert file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes()
    lt.unfuse(ours)
    assert [vars(m).keys() for m in ours.modules()] == [vars(m).keys() for m in theirs.modules()]
    found, expected = (loss_and_gradients(model, batch()) for model in (ours, theirs))
    assert_close(found, expected, rtol=0, atol=0)


def test_a_pickled_model_comes_back_unfused():
    (ours, theirs), file = pair(), io.BytesIO()
    torch.save(ours, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert not our_steps(loaded, batch())
    assert_trains_as(loaded, theirs, batch())


def test_a_resized_vocabulary_keeps_the_fused_loss():
    ours, theirs = pair()
    for model in ours, theirs:
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    assert_trains_as(ours, theirs, batch())
    assert head_is_skipped(ours, batch())


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_generation(family, torch_device):
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    tokens = batch(torch_device)["input_ids"]
    found, expected = (m.eval().generate(tokens, **options) for m in pair(family, torch_device))
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "lora_dropout": 0.3},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
    ],
    ids=["all-linear", "on the head", "saved modules"],
)
def test_peft(options, when, torch_device):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    (ours, theirs), inputs = pair("llama", torch_device), batch(torch_device)
    if when == "after":
        lt.unfuse(ours)
    ours, theirs = adapted(ours), adapted(theirs)
    if when == "after":
        lt.fuse(ours)
    assert_trains_as(ours, theirs, inputs)
    assert our_steps(ours, inputs)["swiglu"] == 2
    assert "LogSoftmaxBackward0" not in steps_of(ours(**inputs).loss)
    assert_close(ours.merge_and_unload()(**inputs).loss, theirs.merge_and_unload()(**inputs).loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, torch_device):
    ours, theirs = pair("qwen3", torch_device)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_as(ours, theirs, batch(torch_device))


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_near_to_float32_as_it_is_unfused(family, autocast, torch_device):
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    (ours, theirs), inputs = pair(family, torch_device, **no_dropout), batch(torch_device)
    exact = loss_and_gradients(theirs, inputs)

    def error_and_dtypes(model):
        dtypes = []
        for module in model.base_model.modules():
            if isinstance(module, nn.Linear) or "Norm" in type(module).__name__:
                module.register_forward_hook(lambda m, x, y: dtypes.append((x[0].dtype, y.dtype)))
        model.zero_grad()
        with torch.autocast(inputs["labels"].device.type, torch.bfloat16, autocast):
            loss = (model if autocast else model.bfloat16())(**inputs).loss
        loss.backward()
        assert_close(loss, exact[0], rtol=0.01, atol=0)
        errors = [(p.grad - exact[1][name]).flatten() for name, p in model.named_parameters()]
        return torch.cat(errors).norm(), dtypes

    found, expected = error_and_dtypes(ours), error_and_dtypes(theirs)
    assert found[0] < 1.5 * expected[0]
    assert found[1] == expected[1]
    with torch.autocast(inputs["labels"].device.type, torch.bfloat16, autocast):
        assert our_steps(ours, inputs).keys() == THROUGHOUT[family].keys()


@pytest.mark.parametrize(("family", "is_whole"), [("llama", False), ("gemma2", True)])
def test_torch_compile(family, is_whole, torch_device):
    torch.compiler.reset()
    (ours, theirs), inputs = pair(family, torch_device, num_hidden_layers=1), batch(torch_device)
    if not is_whole:
        ours.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=is_whole)
    loss, gradients = loss_and_gradients(compiled, inputs)
    gradients = {name.removeprefix("_orig_mod."): each for name, each in gradients.items()}
    assert_agree((loss, gradients), loss_and_gradients(theirs, inputs))
    assert compiled(**inputs).logits is None


def test_an_iteration_reads_no_value_and_copies_no_more(torch_device):
    inputs = batch(torch_device) | {"num_items_in_batch": torch.tensor(9, device=torch_device)}
    counts = []
    for model in pair("qwen3", torch_device):
        model(**inputs)
        with Operations() as operations:
            model(**inputs).loss.backward()
        counts.append(operations.names)
    for name in "_local_scalar_dense", "nonzero", "clone":
        assert counts[0][name] <= counts[1][name], name


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_layer_leaves_pytorch_only_its_products_its_attention_and_sums(family, torch_device):
    def operations_of(layers):
        options = {"num_hidden_layers": layers, "num_attention_heads": 4, "use_cache": False}
        model, inputs = pair(family, torch_device, **options)[0].bfloat16(), batch(torch_device)
        model(**inputs)
        with Operations() as operations:
            model(**inputs).loss.backward()
        return operations.names

    names = operations_of(2) - operations_of(1)
    free = re.compile(r"view|empty|^t$|transpose|detach|attention")
    # The second residual, and five gradients that meet another, less the one in the first's kernel.
    assert {name: n for name, n in names.items() if not free.search(name)} == {"mm": 21, "add": 5}
