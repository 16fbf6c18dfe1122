"""A tiny model of each causal family in Transformers gives its unfused loss and gradients.

A seeded sample runs, or with LANEWISE_TEST_ALL=1 all of them. `-s` prints how many gain what.
"""

import os
import random
from collections import Counter

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lanewise.torch as lt
from tiny_models import assert_agree, batch, config_of, loss_and_gradients, scattered, tiny

LEFT_OUT = {
    "gemma3n": "needs timm; gemma3n_text is its language model",
    "gemma4_assistant": "has no loss",
    "gemma4_unified_assistant": "has no loss",
}
FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - LEFT_OUT.keys())
if os.environ.get("LANEWISE_TEST_ALL") != "1":
    FAMILIES = sorted(random.Random(0).sample(FAMILIES, 24))


def model_and_inputs(family):
    inputs = batch()
    if family.startswith("musicgen"):  # whose causal model is its decoder, over codebooks
        cls = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])
        torch.manual_seed(0)
        model = scattered(cls(config_of(cls.config_class)))
        return model.train(), inputs | {"labels": inputs["labels"][..., None]}
    if family == "git":
        inputs["pixel_values"] = torch.linspace(-1, 1, 384).view(2, 3, 8, 8)
    return tiny(family), inputs


@pytest.fixture(scope="module")
def census():
    counts = Counter()
    yield counts
    print("\n" + ", ".join(f"{n} {what}" for what, n in counts.most_common()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_its_unfused_loss_and_gradients(family, census):
    model, inputs = model_and_inputs(family)
    expected = loss_and_gradients(model, inputs)
    report = lt.fuse(model)
    assert report.fused
    assert_agree(loss_and_gradients(model, inputs), expected)
    census.update(["families", *report.fused])
    census["with a norm"] += any(kind.endswith("norm") for kind in report.fused)
    census["with nothing unfused"] += not report.unfused
