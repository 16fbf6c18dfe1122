"""Fused models under DDP and FSDP2, for distributed_cases.py to run on each rank."""

import copy
import itertools

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lanewise.torch as lt
from tiny_models import batch, steps_of, tiny


def assert_trains_as_one_process(model, alone, device, whole):
    """Twice, since a hook that does not fire may spoil only the next iteration."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for step in range(2):
        batches = [batch(device, seed=step * ranks + each) for each in range(ranks)]
        losses = [alone(**each).loss for each in batches]
        (sum(losses) / ranks).backward()
        output = model(**batches[rank])
        steps = steps_of(output.loss)
        assert output.logits is None
        assert {"rms_normBackward", "ropeBackward", "swigluBackward"} <= set(steps)
        assert any("LinearCrossEntropy" in name for name in steps), steps
        output.loss.backward()
        torch.testing.assert_close(output.loss, losses[rank])
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad), theirs.grad.cpu(), rtol=1e-4, atol=1e-5)


def cases(whole):
    def fused_under_ddp(device, folder):
        alone = tiny("qwen3", device, tie_word_embeddings=True)
        model = copy.deepcopy(alone)
        lt.fuse(model)
        model = torch.nn.parallel.DistributedDataParallel(model)
        assert_trains_as_one_process(model, alone, device, whole)

    def fused_under_fsdp2(device, folder):
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for head, fuses_first in itertools.product(
            ["root", "alone", "with the norm"], [True, False]
        ):
            alone = tiny("qwen3", device, tie_word_embeddings=head == "root")
            model = copy.deepcopy(alone)
            if fuses_first:
                lt.fuse(model)
            units = {"alone": [model.lm_head], "with the norm": [[model.model.norm, model.lm_head]]}
            for unit in *model.model.layers, *units.get(head, []), model:
                fully_shard(unit, mesh=mesh)
            if not fuses_first:
                lt.fuse(model)
            assert_trains_as_one_process(model, alone, device, whole)

    # The oldest Transformers that is supported has no Qwen3, and a loss that stays unfused.
    return [fused_under_ddp, fused_under_fsdp2] if "qwen3" in transformers.CONFIG_MAPPING else []
