"""Tiny language models of Transformers' families, and their comparison with an unfused twin."""

import copy

import torch
import transformers

VOCABULARY = 96
#: Each family takes those of these that its configuration has.
SIZES = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "emb_dim", "embedding_size"], 32),
    **dict.fromkeys(["word_embed_proj_dim", "d_embed", "lru_width", "attention_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "n_inner", "d_ff", "dff", "d_inner"], 48),
    **dict.fromkeys(["decoder_ffn_dim", "encoder_ffn_dim", "ffn_hidden_size"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["shared_intermediate_size", "expert_ffn_hidden_size"], 16),
    **dict.fromkeys(["intermediate_size_mlp", "dense_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 2),
    **dict.fromkeys(["decoder_layers", "encoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], 2),
    **dict.fromkeys(["decoder_attention_heads", "encoder_attention_heads"], 2),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "moe_topk", "moe_k"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank", "d_head"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"], 8),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], 64),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "linear_num_heads"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "index_num_heads"], 2),
    **dict.fromkeys(["mamba_d_head", "mamba_head_dim", "linear_head_dim", "mamba_d_state"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "ssm_state_size"], 16),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size", "state_size"], 8),
    **dict.fromkeys(["n_groups", "n_shared_experts"], 1),
    "num_experts_per_token": 2,
    "num_expert_group": 1,
    "mamba_d_ssm": 64,
    "encoder_hash_byte_group_vocab": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_ZAMBA = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "attention_hidden_size": 64,
}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
#: What a family, or a part of one, needs beside those sizes.
SPECIAL = {
    "bailing_hybrid": _HYBRID,
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},
    "blt": {"use_cache": False, "patch_in_forward": False},
    "blt_local_encoder": {"hidden_size_global": 32},
    "blt_local_decoder": {"hidden_size_global": 32},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32},
    "dots3_note_vision_encoder": {
        "pyramid_num_routed": [-1, 4],
        "adapter_in_dim": 32,
        "adapter_out_dim": 32,
    },
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "git_vision_model": {"image_size": 8, "patch_size": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_next": _HYBRID,
    "qwen4_exp_text": {
        "num_hidden_layers": 4,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "qwen4_moe_text": {"num_hidden_layers": 4},
    "qwen4_text": {"num_hidden_layers": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
        "is_decoder": True,
        "axial_pos_shape": (3, 4),
        "axial_pos_embds_dim": (16, 16),
        "attn_layers": ["local", "local"],
        "local_attn_chunk_length": 4,
        "max_position_embeddings": 12,
    },
    "xlstm": {
        "use_cache": False,
        "hidden_size": 128,
        "embedding_dim": 128,
        "num_blocks": 2,
        "chunk_size": 4,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def config_of(cls, **options):
    usual = cls()
    sizes = {name: size for name, size in SIZES.items() if name in vars(usual)}
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    for name in cls.sub_configs:
        if (part := getattr(usual, name, None)) is not None:
            sizes[name] = config_of(type(part))
    return cls(**sizes | copy.deepcopy(SPECIAL.get(cls.model_type, {})) | options)


@torch.no_grad()
def scattered(model):
    """Norms' weights start as ones, which would hide a missing one."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def tiny(family, device="cpu", **options):
    torch.manual_seed(0)
    config = config_of(transformers.CONFIG_MAPPING[family], **options)
    return scattered(transformers.AutoModelForCausalLM.from_config(config)).to(device).train()


def batch(device="cpu", rows=2, length=12, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=generator).to(device)
    labels = tokens.clone()
    labels[0, :4] = -100
    return {"input_ids": tokens, "labels": labels}


def loss_and_gradients(model, inputs):
    torch.manual_seed(1)  # for dropout
    model.zero_grad()
    loss = model(**inputs)[0]
    loss.backward()
    gradients = {k: p.grad.clone() for k, p in model.named_parameters() if p.grad is not None}
    return loss.detach(), gradients


def assert_agree(found, expected, tolerance=1e-4):
    """A gradient that is zero but for rounding is judged by the size of the others."""
    torch.testing.assert_close(found[0], expected[0], rtol=tolerance / 10, atol=0)
    assert found[1].keys() == expected[1].keys()
    largest = max(each.float().norm() for each in expected[1].values())
    for name, gradient in expected[1].items():
        error = (found[1][name].float() - gradient.float()).norm()
        assert error <= tolerance * (gradient.float().norm() + 0.01 * largest), name


def assert_trains_as(model, unfused, inputs, tolerance=1e-4):
    expected = loss_and_gradients(unfused, copy.copy(inputs))
    assert_agree(loss_and_gradients(model, copy.copy(inputs)), expected, tolerance)


def steps_of(loss):
    """The names of the nodes of a backward pass."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.name() for node in seen]
