"""A joint whose output layer is not a plain linear map, against one call of it on every cell."""

import contextlib
import copy
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from ops.test_transducer_joint import CELL, CLASSES, LENGTHS, UNITS, network
from tilewright import nn, ops
from tilewright.ops._output_layer import linear_parameters

CELLS = sum(frames * (labels + 1) for frames, labels in LENGTHS)
TRIAL = 4 * 4 + 6  # the rows of the calls that show whether the layer treats each row by itself


def make_joint(classes=CLASSES, **options):
    options = {"reduction": "none", "workspace": 9 * CELL} | options
    return nn.TransducerJoint(UNITS, classes, **options)


def make_batch(lengths=LENGTHS):
    encoder, predictor, _, _, *integers = network(lengths)
    return encoder.requires_grad_(), predictor.requires_grad_(), *integers


def unfused(joint, encoder, predictor, *integers):
    logits = joint.logits(encoder[:, :, None], predictor[:, None])
    names = ("blank", "clamp", "fastemit_lambda", "reduction")
    options = {name: getattr(joint, name) for name in names}
    if joint.durations is None:
        return ops.rnnt_loss_reference(logits, *integers, **options)
    options |= {"sigma": joint.sigma, "omega": joint.omega}
    return ops.tdt_loss_reference(logits, *integers, joint.durations, **options)


def results(costs, *tensors):
    """With another weight on each cost."""
    wanted = [x for x in tensors if x.requires_grad]
    weights = torch.linspace(1, -2.5, len(costs)).to(costs)
    return costs, torch.autograd.grad(costs, wanted, weights)


def assert_agrees(joint, batch, *others, call=lambda joint, *batch: joint(*batch)):
    start = copy.deepcopy(joint.state_dict())
    found = results(call(joint, *batch), *batch, *joint.parameters(), *others)
    end = copy.deepcopy(joint.state_dict())
    joint.load_state_dict(start)
    assert_close(found, results(unfused(joint, *batch), *batch, *joint.parameters(), *others))
    assert_close(end, joint.state_dict())


class Adapted(torch.nn.Linear):
    def __init__(self, dropout=0.0):
        super().__init__(UNITS, CLASSES)
        down, up = torch.nn.Linear(UNITS, 2), torch.nn.Linear(2, CLASSES)
        self.adapter = torch.nn.Sequential(torch.nn.Dropout(dropout), down, up)

    def forward(self, x):
        return super().forward(x) + self.adapter(x)


class Called(torch.nn.Linear):
    def __call__(self, x):
        return super().__call__(x).tanh()


class Halving(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return result / 2 if function is F.linear else result


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is F.linear else result


def with_a_subclass_weight(layer):
    weight = layer.weight.detach().as_subclass(Halving)
    del layer.weight
    layer.weight = weight


def harmless_hook(layer):
    layer.register_forward_hook(lambda *_: None)


# Each changes a layer, and gives any other that is to take its place.
CHANGES = {
    "subclass": lambda layer: Adapted(),
    "__call__": lambda layer: Called(UNITS, CLASSES),
    "wrapper": lambda layer: torch.nn.Sequential(layer, torch.nn.LogSoftmax(-1)),
    "fewer classes": lambda layer: layer.register_forward_hook(lambda _, x, y: y[..., :-2]),
    "own forward": lambda layer: setattr(
        layer, "forward", lambda x: x @ layer.weight.T * layer.bias
    ),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, x: x[0] - 1),
    "backward hook": lambda layer: layer.register_full_backward_hook(lambda _, x, y: (3 * x[0],)),
    "backward pre-hook": lambda layer: layer.register_full_backward_pre_hook(lambda _, y: (-y[0],)),
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight subclass": with_a_subclass_weight,
    "spectral norm by a hook": torch.nn.utils.spectral_norm,
    "spectral norm inside": lambda layer: torch.nn.Sequential(
        parametrizations.spectral_norm(layer)
    ),
}


def changed(change, **options):
    joint = make_joint(**options)
    if isinstance(layer := change(joint.output), torch.nn.Module):
        joint.output = layer
    return joint


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_layer_is_called(change):
    joint, batch = changed(change), make_batch()
    assert_agrees(joint, batch)
    logits = joint.eval().logits(batch[0][:, :, None], batch[1][:, None])
    assert_close(joint.align(*batch), ops.rnnt_align(logits, *batch[2:]))


@pytest.mark.parametrize(
    "change",
    [
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
        lambda layer: type("Named", (torch.nn.Linear,), {})(UNITS, CLASSES, bias=False),
        lambda layer: setattr(layer, "forward", layer.forward),
        lambda layer: layer.register_forward_hook(print).remove(),
    ],
)
def test_a_layer_that_is_linear_at_this_call_is_fused(change):
    joint = changed(change)
    with torch.device("cpu"):
        assert joint(*make_batch()).grad_fn.name() == "joint_lossBackward"
    assert_agrees(joint, make_batch())


@contextlib.contextmanager
def patched(owner, name):
    stock = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments: 2 * stock(*arguments))
        yield


@pytest.mark.parametrize(
    "scope",
    [
        lambda: patched(torch.nn.Linear, "forward"),
        lambda: patched(F, "linear"),
        lambda: register_module_forward_hook(lambda m, x, y: 2 * y if len(x) == 1 else None),
        Doubling,
    ],
)
def test_changes_to_every_linear_layer(scope):
    joint = make_joint()
    with scope():
        assert_agrees(joint, make_batch())
    assert linear_parameters(joint.output)


@pytest.mark.parametrize(
    "options",
    [
        {"workspace": CELL, "activation": "tanh"},
        {"workspace": 4 * CELL, "blank": 4, "clamp": 0.05, "fastemit_lambda": 0.1},
        {"workspace": None, "classes": 8, "durations": [0, 1, 3], "sigma": 0.05},
        {"classes": 8, "durations": [0, 1, 3], "omega": 1.0, "activation": "sigmoid"},
    ],
)
def test_options(options):
    with torch.autograd.set_detect_anomaly(True):
        assert_agrees(changed(lambda _: Adapted(), **options), make_batch())


@pytest.mark.usefixtures("every_back_end")
def test_blocks_fit_the_workspace_and_are_not_kept():
    joint, batch, rows, alive = make_joint(), make_batch(), [], weakref.WeakSet()

    def spy(_, inputs, logits):
        assert len(alive) <= 4
        rows.append(len(logits))
        alive.update(x.untyped_storage() for x in (*inputs, logits))

    joint.output.register_forward_hook(spy)
    costs = joint(*batch)
    assert (sum(rows), max(rows), len(alive)) == (CELLS + TRIAL, 9, 0)
    costs.sum().backward()
    assert (sum(rows), len(alive)) == (2 * CELLS + TRIAL, 0)


def test_backward_lets_go_of_the_states():
    joint, (encoder, *rest) = changed(harmless_hook), make_batch()
    encoder = encoder * 2
    memory = weakref.ref(encoder.untyped_storage())
    costs = joint(encoder, *rest)
    del encoder
    costs.sum().backward()
    gc.collect()
    assert memory() is None


def test_a_tensor_from_outside_gets_its_gradient_and_hooks_run_once():
    joint, shift = make_joint(), torch.randn(CLASSES, requires_grad=True)
    bias, calls = 2 + shift, []
    joint.output.register_forward_hook(lambda _, x, y: y + bias)
    joint.output.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    assert_agrees(joint, make_batch(), shift)
    joint.output.weight.register_post_accumulate_grad_hook(calls.append)
    joint(*make_batch()).sum().backward()
    assert len(calls) == 1


def test_dropout_has_one_mask_in_forward_and_backward():
    joint = changed(lambda _: Adapted(0.5), dropout=0.3, activation="tanh").double()
    encoder, predictor, *integers = make_batch([(3, 2), (2, 0)])

    def costs(encoder, down):
        torch.manual_seed(1)
        batch = encoder, predictor.double(), *integers
        return torch.func.functional_call(joint, {"output.adapter.1.weight": down}, batch)

    inputs = [x.detach().double().requires_grad_() for x in (encoder, torch.randn(2, UNITS))]
    assert torch.autograd.gradcheck(costs, inputs, fast_mode=True)
    assert not torch.equal(*(joint(encoder, predictor, *integers) for _ in range(2)))


def test_backward_meets_the_layer_as_forward_did():
    def call(joint, *batch):
        with joint.output.register_forward_hook(lambda _, x, y: y.tanh()), Doubling():
            costs = joint(*batch)
        joint.output.adapter = torch.nn.Identity()
        return costs

    joint, batch = changed(lambda _: Adapted()), make_batch()
    stock, tensors = copy.deepcopy(joint), [*batch, *joint.parameters()]
    stock.output.register_forward_hook(lambda _, x, y: y.tanh())
    with Doubling():
        expected = results(unfused(stock, *batch), *batch, *stock.parameters())
    assert_close(results(call(joint, *batch), *tensors), expected)


class WarmingUp(torch.nn.Linear):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return super().forward(x) * (1 + self.steps / 1000)


def test_an_attribute_that_the_logits_depend_on_changes_once():
    joint, batch = changed(lambda _: WarmingUp(UNITS, CLASSES)), make_batch()
    stock = copy.deepcopy(joint)
    for step in (1, 2):
        found = results(joint(*batch), *joint.parameters())
        assert_close(found, results(unfused(stock, *batch), *stock.parameters()))
        assert joint.output.steps == step


def test_an_attribute_that_only_observes_sees_every_cell():
    joint = make_joint()
    joint.output.rows = 0
    joint.output.register_forward_hook(lambda m, x, y: setattr(m, "rows", m.rows + len(y)))
    joint(*make_batch()).sum().backward()
    assert joint.output.rows == CELLS


def test_a_layer_that_is_frozen_only_during_forward():
    joint, batch = changed(lambda _: Adapted()).requires_grad_(False), make_batch()
    costs, expected = joint(*batch), results(unfused(joint, *batch), *batch)
    joint.requires_grad_(True)
    assert_close(results(costs, *batch), expected)
    assert all(parameter.requires_grad for parameter in joint.parameters())


def test_two_calls_of_a_stateful_layer_before_backward():
    joint, batch = changed(torch.nn.utils.spectral_norm), make_batch()
    start = copy.deepcopy(joint.state_dict())
    found = results(joint(*batch) * joint(*batch) / 100, *joint.parameters())
    joint.load_state_dict(start)
    costs = unfused(joint, *batch) * unfused(joint, *batch) / 100
    assert_close(found, results(costs, *joint.parameters()))


@pytest.mark.parametrize("autocast", [False, True])
def test_many_blocks_of_16_bits_add_up_in_float32(autocast):
    joint, batch = changed(harmless_hook, workspace=CELL), make_batch([(40, 9)])
    if not autocast:
        joint.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        _, found = results(joint(*batch), *joint.parameters())
    _, exact = results(unfused(joint.float(), *batch), *joint.parameters())
    for a, b in zip(found, exact, strict=True):
        assert 0 < (a - b).norm() < torch.finfo(torch.bfloat16).eps * b.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_may_constrain_its_weight(dtype):
    def clip(layer, _):
        layer.weight.data.clamp_(-0.125, 0.125)

    joint = make_joint(dtype=dtype)
    joint.output.register_forward_pre_hook(clip)
    joint(*make_batch()).sum().backward()
    assert joint.output.weight.abs().max() == 0.125


def counted(joint, *batch):
    with FlopCounterMode(display=False) as counter:
        joint(*batch).sum().backward()
    assert counter.get_total_flops() >= 6 * CELLS * UNITS * CLASSES
    return joint(*batch)


@pytest.mark.parametrize(
    "call",
    [
        lambda joint, *batch: checkpoint(joint, *batch, use_reentrant=False),
        lambda joint, *batch: torch.compile(joint, backend="aot_eager")(*batch),
        counted,
    ],
)
def test_inside_checkpoints_compilation_and_modes(call):
    assert_agrees(changed(lambda _: Adapted()), make_batch(), call=call)


@pytest.mark.parametrize("name", ["own forward", "pre-hook"])
def test_a_compiled_joint_notices_a_change(name):
    torch.compiler.reset()
    joint, batch = make_joint(), make_batch()
    compiled = torch.compile(joint, backend="eager")
    compiled(*batch)
    CHANGES[name](joint.output)
    assert_close(compiled(*batch), unfused(joint, *batch))


def test_a_plain_joint_can_be_exported():
    joint, batch = make_joint(), make_batch()
    assert_close(torch.export.export(joint, batch).module()(*batch), unfused(joint, *batch))
    assert_close(torch.fx.symbolic_trace(joint)(*batch), unfused(joint, *batch))
    harmless_hook(joint.output)
    with pytest.raises(tw.ArgumentError, match="cannot be traced; merge its adapters"):
        torch.export.export(joint, batch)


def test_one_whole_graph_is_refused_with_the_cause_and_the_cure():
    torch.compiler.reset()
    compiled = torch.compile(changed(harmless_hook), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"not a plain.* remove its hooks.* without fullgraph"):
        compiled(*make_batch())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_lazy_layer_without_gradients(mode):
    joint, batch = changed(lambda _: torch.nn.LazyLinear(CLASSES)), make_batch()
    results(joint(*batch), *joint.parameters())
    harmless_hook(joint.output)
    with mode():
        assert_close(joint(*batch), unfused(joint, *batch))


def test_an_empty_batch_gives_zero_gradients():
    joint = changed(harmless_hook)
    costs, gradients = results(joint(*(x[:0] for x in make_batch())), *joint.parameters())
    assert costs.shape == (0,) and not any(x.any() for x in gradients)


def test_data_parallel_training_reduces_each_gradient_once():
    joint, batch = changed(lambda _: Adapted()), make_batch()
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(joint)
        for _ in range(2):
            joint.zero_grad()
            parallel(*batch).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    expected = torch.autograd.grad(unfused(joint, *batch).sum(), list(joint.parameters()))
    assert_close([x.grad for x in joint.parameters()], expected)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["output"]}])
def test_peft(options):
    import peft

    model = torch.nn.ModuleDict({"other": torch.nn.Linear(1, 1), "joint": make_joint()})
    target = "other" if "modules_to_save" in options else "output"
    config = peft.LoraConfig(target_modules=[target], init_lora_weights=False, **options)
    peft.get_peft_model(model, config)
    assert_agrees(model["joint"], make_batch())


@pytest.mark.filterwarnings("ignore:.*(quantiz|reduce_range)")
def test_quantised_weights():
    joint, batch = make_joint(), make_batch()
    joint.output.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    joint.output = torch.ao.nn.qat.Linear.from_float(joint.output)
    stock = copy.deepcopy(joint)
    found = results(joint(*batch), *batch, *joint.parameters())
    assert_close(found, results(unfused(stock, *batch), *batch, *stock.parameters()))
    assert_close(joint.state_dict(), stock.state_dict())


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_dynamic_quantisation_is_called():
    joint, batch = torch.ao.quantization.quantize_dynamic(make_joint()), make_batch()
    with torch.no_grad():
        assert_close(joint(*batch), unfused(joint, *batch), rtol=1 / 127, atol=0)  # one step


def test_a_weight_that_changes_before_backward_is_caught():
    joint = changed(harmless_hook)
    loss = joint(*make_batch()).sum()
    joint.output.weight.data *= 1.01
    with pytest.raises(tw.StaleTensorError, match="gave other logits in backward"):
        loss.backward()


def with_a_running_mean(layer):
    layer.register_buffer("mean", torch.zeros(CLASSES))
    layer.register_forward_hook(lambda m, x, y: y - m.mean.lerp_(y.detach().mean(0), 0.001))


def then(function):
    return lambda layer: layer.register_forward_hook(lambda _, x, y: function(y))


def positions(rows):
    return torch.arange(len(rows))[:, None]


class Positional(Adapted):
    def forward(self, x):
        return super().forward(x + positions(x).sin())


def after(module):
    return lambda layer: torch.nn.Sequential(layer, module)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_a_running_mean, "its buffer mean depends on the rows"),
        (after(torch.nn.BatchNorm1d(CLASSES)), "its BatchNorm1d mixes the rows"),
        (after(torch.nn.Flatten(0)), r"but gave \(88,\) for \(8, 19\)"),
        (after(torch.nn.GRU(CLASSES, CLASSES)), "but gave tuple"),
        (
            lambda layer: layer.register_forward_hook(lambda _, x, y: y * random.random()),
            "random numbers that are not PyTorch's",
        ),
        (after(torch.nn.Softmax(0)), "a row's logits depend on the other rows"),
        (then(lambda y: y.cumsum(-2)), "depend on the other rows"),
        (then(lambda y: y - y.mean(-2, keepdim=True) / 100), "depend on the other rows"),
        (then(lambda y: y - y.amax(-2, keepdim=True)), "depend on the other rows"),
        (then(lambda y: y * (1 + positions(y) / 100)), "depend on its position"),
        (then(lambda y: y * (1 + positions(y) % 2)), "depend on its position"),
        (then(lambda y: y / len(y) ** 0.5), "on the number of rows"),
        (lambda _: Positional(0.5), "depend on its position"),
    ],
)
def test_a_layer_that_cannot_be_called_in_blocks_is_refused(change, message):
    random.seed(0)
    with pytest.raises(tw.Error, match=message):
        changed(change)(*make_batch()).sum().backward()


def test_mixing_is_found_in_blocks_of_one_row():
    with pytest.raises(tw.ArgumentError, match="depend on the other rows"):
        changed(after(torch.nn.Softmax(0)), workspace=CELL)(*make_batch())


def test_a_faint_dependence_on_position_is_found_in_a_large_block():
    joint = changed(then(lambda y: y * (1 + positions(y) / 1e5)), workspace="1MiB")
    with pytest.raises(tw.ArgumentError, match="depend on its position"):
        joint(*make_batch([(40, 9)]))


def test_a_layer_that_is_random_in_evaluation_too_is_accepted_and_keeps_its_mode():
    joint = changed(then(lambda y: F.dropout(y, 0.1, training=True)))
    joint(*make_batch()).sum().backward()
    assert joint.output.training


def test_bad_samples_and_other_derivatives_are_refused():
    joint, batch = changed(harmless_hook), make_batch()
    for lengths in ([6, 1, 9, 3], [0, 0, -1, 0]):
        with pytest.raises(
            tw.ArgumentError, match=r"logit_lengths is.*\nin a call of TransducerJoint$"
        ):
            joint(*batch[:3], torch.tensor(lengths), batch[4])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(joint(*batch).sum(), batch[0], create_graph=True)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: joint(x, *batch[1:]).sum())(batch[0])
