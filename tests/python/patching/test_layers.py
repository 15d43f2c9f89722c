"""Patched norms, gated MLPs and GELUs, and their lookalikes, against the stock modules."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers.activations import ACT2FN
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import tilewright as tw
from patching.tiny_models import Operators, assert_same, step, tiny


def randomised(module):
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) / 2
    return module


def results(module, x, *args):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = module(x * 1, *args)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], torch.rand(y.shape).to(y))


def assert_as_stock(module, x, *args, uses, tolerance=1e-5):
    """`module` is patched. `uses` is the operator that must run, or None if none may."""
    expected = results(copy.deepcopy(module), x, *args)
    with Operators() as seen:
        found = results(module, x, *args)
    assert seen.ours == ({uses} if uses else set())
    assert found[0].stride() == expected[0].stride()
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, rtol=tolerance, atol=tolerance * float(b.detach().abs().max()))


@pytest.mark.parametrize(
    ("model_type", "replaced"),
    [
        ("llama", {"input_layernorm": "RMS norm", "mlp.act_fn": "SiLU, fused"}),
        ("gemma3_text", {"self_attn.q_norm": "1 + w", "mlp.act_fn": "tanh GELU, fused"}),
        ("phi3", {"mlp.activation_fn": "SiLU, fused"}),
        ("gpt2", {"mlp.act": "tanh GELU"}),
    ],
)
def test_what_a_model_has_replaced(model_type, replaced):
    model = tiny(model_type)
    expected, patch = step(model), tw.patch(model)
    for ending, text in replaced.items():
        (name,) = [name for name in patch.replaced if name.endswith(f".0.{ending}")]
        assert text in patch.replaced[name] and f".*.{ending} (4): " in str(patch)
    with Operators() as seen:
        assert_same(step(model), expected)
    assert not (seen.names - seen.ours) & {"silu", "gelu", "tanh", "rsqrt"}


NORMS = {
    "llama": lambda: LlamaRMSNorm(16, 1e-3),
    "gemma": lambda: GemmaRMSNorm(16),
    "torch": lambda: nn.RMSNorm(16),
    "no weight": lambda: nn.RMSNorm(16, 1e-5, elementwise_affine=False),
}


@pytest.mark.parametrize("kind", NORMS)
def test_a_norm_in_any_layout(kind):
    norm = randomised(NORMS[kind]())
    assert "RMS norm" in tw.patch(norm).replaced[""]
    x = torch.randn(2, 3, 5, 16) / 100
    for view in (x, x[0, 0], x.transpose(1, 2), x.permute(2, 0, 1, 3)):
        assert_as_stock(norm, view, uses="rms_norm")
    assert_as_stock(norm, torch.randn(16, 3).T, uses=None)


@pytest.mark.parametrize("kind", ["llama", "gemma"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16], ids=str)
def test_a_norm_keeps_its_rule_for_types(kind, stored, given):
    norm = randomised(NORMS[kind]())
    tw.patch(norm)
    assert_as_stock(norm.to(stored), torch.randn(3, 16).to(given), uses="rms_norm", tolerance=2e-2)


class Norm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.eps, self.function = nn.Parameter(torch.ones(16)), 1e-6, function

    def forward(self, x, gate=None):
        return self.function(self, x if gate is None else x * gate)


def rms(x, eps):
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.weight * x / rms(x, self.eps)


LOOKALIKES = {
    "eps outside": lambda m, x: m.weight * x / (rms(x, 0) + m.eps),
    "another eps": lambda m, x: m.weight * x / rms(x, 2 * m.eps),
    "centred": lambda m, x: F.layer_norm(x, [16], m.weight, eps=m.eps),
    "groups": lambda m, x: (
        m.weight * F.rms_norm(x.unflatten(-1, (2, 8)), [8], eps=m.eps).flatten(-2)
    ),
    "clamped": lambda m, x: m.weight * (y := x.clamp(-6e4, 6e4)) / rms(y, m.eps),
    "detached": lambda m, x: m.weight * x / rms(x, m.eps).detach(),
    "dropout": lambda m, x: F.dropout(m.weight * x / rms(x, m.eps), 0.1, m.training),
    "positive weight": lambda m, x: m.weight.abs() * x / rms(x, m.eps),
    "counting": counting,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_norm_is_left(name):
    model = nn.Sequential(Norm(LOOKALIKES[name]).eval())
    assert "0" in tw.patch(model).skipped
    assert not hasattr(model[0], "calls")
    assert_as_stock(model, torch.randn(3, 16), uses=None)


def test_a_call_that_no_trial_covered_is_the_modules_own():
    norm = randomised(Norm(lambda m, x: m.weight * x / rms(x, m.eps)))
    patch, x = tw.patch(norm), torch.randn(3, 16)
    assert_as_stock(norm, x, uses="rms_norm")
    assert_as_stock(norm, x, torch.rand(16), uses=None)
    assert_as_stock(norm, x[:, :1], uses=None)
    norm.eps = 0.5
    assert_as_stock(norm, x, uses=None)
    assert patch.skipped[""] == "its attributes have changed"


class ScaledNorm(nn.RMSNorm):
    def __init__(self):
        super().__init__(8, eps=1e-5)
        self._gain, self.gains, self.factor = 1.0, {"all": [1.0]}, torch.tensor(1.0)
        self.options = SimpleNamespace(gain=1.0)

    def forward(self, x):
        gain = self._gain * self.gains["all"][0] * self.factor * self.options.gain
        return super().forward(x) * gain


@pytest.mark.parametrize(
    "change",
    [
        lambda norm: setattr(norm, "_gain", 0.5),
        lambda norm: norm.gains.update(all=[0.5]),
        lambda norm: norm.factor.fill_(0.5),
        lambda norm: setattr(norm, "factor", torch.tensor(0.5)),
        lambda norm: setattr(norm.options, "gain", 0.5),
    ],
)
def test_a_norm_follows_attributes_of_every_kind(change):
    norm, x = ScaledNorm(), torch.randn(2, 3, 8)
    tw.patch(norm)
    norm._is_marked_by_a_library = True
    assert_as_stock(norm, x, uses="rms_norm")
    change(norm)
    assert_as_stock(norm, x, uses=None)


def test_a_norm_that_keeps_a_tensor_is_left():
    class KeepingNorm(nn.RMSNorm):
        def forward(self, x):
            self.power = x.square().mean()
            return super().forward(x)

    norm = KeepingNorm(8, eps=1e-5)
    assert not tw.patch(norm).replaced
    norm(torch.full((2, 8), 3.0))
    assert norm.power == 9


class MLP(nn.Module):
    def __init__(self, activation, combine=lambda gate, up: gate * up):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)
        self.act, self.combine = ACT2FN[activation], combine

    def forward(self, x):
        return self.down(self.combine(self.act(self.gate(x)), self.up(x)))


@pytest.mark.parametrize(
    ("activation", "uses"),
    [
        ("silu", "gated"),
        ("gelu", "gated"),
        ("gelu_new", "gated"),
        ("gelu_pytorch_tanh", "gated"),
        ("quick_gelu", None),
        ("gelu_10", None),
        ("relu2", None),
    ],
)
def test_a_gated_mlp(activation, uses):
    mlp = randomised(MLP(activation))
    assert ("act" in tw.patch(mlp).replaced) == bool(uses)
    assert_as_stock(mlp, torch.randn(2, 5, 8), uses=uses)


@pytest.mark.parametrize(
    ("activation", "combine", "uses"),
    [
        ("silu", lambda gate, up: (up + 1) * gate, "gated"),
        ("silu", lambda gate, up: gate + up, None),
        ("silu", lambda gate, up: gate * up + gate, None),
        ("silu", lambda gate, up: gate * up[..., :1], None),
        ("gelu", lambda gate, up: gate.clamp(max=1) * up, "gelu"),
    ],
)
def test_other_uses_of_an_activation(activation, combine, uses):
    mlp = randomised(MLP(activation, combine))
    tw.patch(mlp)
    assert_as_stock(mlp, torch.randn(2, 5, 8), uses=uses)


def test_changes_to_a_patched_mlp_are_honoured():
    mlp, x = randomised(MLP("silu")), torch.randn(5, 8)
    tw.patch(mlp)
    mlp.up.register_forward_hook(lambda _, __, y: y.tanh())
    assert_as_stock(mlp, x, uses="gated")
    mlp.combine = lambda gate, up: gate.mul_(2) - up
    assert_as_stock(mlp, x, uses=None)


def test_trials_leave_no_trace():
    model, calls = tiny("llama"), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        patch = tw.patch(model)
    assert len(patch.replaced) == 13 and list(patch.skipped) == ["lm_head"]
    assert not calls and torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_model_without_weights_yet():
    assert len(tw.patch(tiny("llama").to("meta")).replaced) == 14
