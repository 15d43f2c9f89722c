"""Tiny models of transformers with random weights, and how a patched one must compare."""

import contextlib
import dataclasses
import warnings

import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 211
MOST_PARAMETERS = 20_000_000

SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_dim embedding_size
        word_embed_proj_dim attention_hidden_size lru_width input_embedding_size
        output_embedding_size""",
    48: """intermediate_size ffn_dim d_inner n_inner dff dim_ff ffn_hidden_size decoder_ffn_dim
        encoder_ffn_dim intermediate_size_mlp dense_intermediate_size feed_forward_size
        shared_intermediate_size prefix_dense_intermediate_size""",
    16: """head_dim d_head dim_head kv_channels moe_intermediate_size expert_ffn_hidden_size
        shared_expert_intermediate_size moe_shared_expert_intermediate_size q_lora_rank
        kv_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim global_head_dim
        hidden_size_per_layer_input index_head_dim swa_head_dim o_lora_rank linear_head_dim
        mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num""",
    2: """num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_experts_per_tok moe_topk moe_k
        linear_num_key_heads linear_num_value_heads index_n_heads o_groups swa_num_attention_heads
        swa_num_key_value_heads linear_num_heads top_k_experts""",
    1: "n_group topk_group n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks
    num_decoder_layers depth""".split()  # noqa: SIM905

# What the rules above cannot know.
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
HEADS = {"head_dim": 16, "num_key_value_heads": 2}
SPECIAL = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4},
    "codegen": {"n_head": 4},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48},
    },
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": HEADS,
    "hunyuan_v1_moe": HEADS,
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": HEADS,
    "nemotron": HEADS,
    "reformer": {  # which reseeds the generator, so its dropout never repeats
        "axial_pos_embds": False,
        "attn_layers": ["local"],
        "local_attn_chunk_length": 4,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(kind, defaults):
    """The arguments that make a tiny configuration of the class `kind`."""
    fields = {field.name for field in dataclasses.fields(kind)}
    changes = {}
    for name, value in vars(defaults).items():
        if name not in fields:
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = type(value)(**shrunk(type(value), value))
        elif name in SIZE_OF and isinstance(value, int):
            changes[name] = SIZE_OF[name] if value else value
        elif name in DEPTHS and isinstance(value, int):
            changes[name] = min(value, 4)
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int):
            changes[name] = min(value, VOCABULARY - 1)
        elif name in ("is_decoder", "use_cache"):
            changes[name] = name == "is_decoder"
    return changes


def tiny(model_type, **changes):
    """Its weights are large enough for a cap, a scale or a norm's weight to matter."""
    kind = transformers.CONFIG_MAPPING[model_type]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = kind(**shrunk(kind, kind()) | SPECIAL.get(model_type, {}) | changes)
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        if size > MOST_PARAMETERS:
            raise ValueError(f"{size} parameters are not tiny")
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.float().train()


def batch(samples=2, length=12):
    ids = torch.randint(
        5, VOCABULARY - 5, (samples, length), generator=torch.Generator().manual_seed(1)
    )
    labels = ids.clone()
    labels[0, :5] = -100
    return {"input_ids": ids, "labels": labels}


def step(model, inputs=None, loss_of=lambda outputs: outputs.loss):
    """The loss and the gradients of one call."""
    torch.manual_seed(2)
    model.zero_grad()
    loss = loss_of(model(**inputs or batch()))
    loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return loss.detach(), gradients


def gradient_error(found, expected):
    """Each gradient is judged by its own norm, with a floor for those that are only rounding."""
    assert found[1].keys() == expected[1].keys()
    floor = max(x.norm() for x in expected[1].values()) * 1e-2
    errors = [found[1][name].to(x).dist(x) / (x.norm() + floor) for name, x in expected[1].items()]
    return torch.stack(errors).max().item()


def assert_same(found, expected, tolerance=1e-4):
    assert_close(found[0], expected[0], rtol=tolerance / 10, atol=0)
    assert gradient_error(found, expected) <= tolerance


class Operators(TorchDispatchMode):
    """Collects the names of the operators that run, and the shapes of their results."""

    def __init__(self):
        super().__init__()
        self.names, self.widths, self.ours = set(), set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names.add(func.overloadpacket.__name__)
        if func.namespace.startswith("tilewright") and "backward" not in func.name():
            self.ours.add(func.overloadpacket.__name__)
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm") and not result.is_meta:
            self.widths.add(result.shape[-1])
        return result

    def fused_the_head(self, classes=VOCABULARY):
        return bool(self.names & {"head_loss", "joint_loss"}) and classes not in self.widths


@contextlib.contextmanager
def expect_fusion(expected=True, classes=VOCABULARY):
    with Operators() as seen:
        yield seen
    assert seen.fused_the_head(classes) == expected
