"""A patched model under the libraries that train it."""

import copy

import accelerate
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import tilewright as tw
from patching.tiny_models import Operators, assert_same, batch, expect_fusion, step, tiny
from pipeline.ranks import on_ranks
from tilewright import pipeline
from tilewright.offload import Offloader


def stock_and_patched(model_type="llama"):
    stock = tiny(model_type, num_hidden_layers=1, tie_word_embeddings=True, use_cache=False)
    patched = copy.deepcopy(stock)
    tw.patch(patched)
    return stock, patched


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_trainer(smoothing, tmp_path):
    ids, labels = batch(8).values()
    data = [{"input_ids": x, "labels": y, "unused": 0} for x, y in zip(ids, labels, strict=True)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.5,
        label_smoothing_factor=smoothing,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )

    def train(model, fuses):
        metrics = lambda result: {"mean": float(abs(result.predictions).mean())}  # noqa: E731
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, compute_metrics=metrics
        )
        with expect_fusion(fuses):
            loss = trainer.train().training_loss
        found = trainer.evaluate(data)
        return loss, found["eval_loss"], found["eval_mean"], model.state_dict()

    stock, patched = stock_and_patched()
    assert_close(train(patched, not smoothing), train(stock, False), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_accelerates_mixed_precision(is_patched_first):
    stock, model = (tiny("llama", num_hidden_layers=1) for _ in range(2))
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        patch = is_patched_first and tw.patch(model)
        stock, model = accelerator.prepare(stock, model)
        patch, expected = patch or tw.patch(model), step(stock)
        with expect_fusion():
            assert_same(step(model), expected, 4e-2)
        patch.remove()
        assert_close(step(model), expected, rtol=0, atol=0)
        stock, model = (
            accelerator.unwrap_model(x, keep_fp32_wrapper=False) for x in (stock, model)
        )
        assert_close(step(model), step(stock), rtol=0, atol=0)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_the_offloader(is_patched_first, tmp_path):
    expected = step(stock_and_patched()[1])
    model, offloader = stock_and_patched()[0], Offloader(0, tmp_path, min_bytes=1)
    patch = is_patched_first and tw.patch(model)
    attachment = offloader.attach(model)
    patch = patch or tw.patch(model)
    for _ in range(2):
        with expect_fusion():
            assert_close(step(model), expected, rtol=0, atol=0)
    assert offloader.report().bytes_written
    patch.remove()
    attachment.remove()
    assert_close(step(model), step(stock_and_patched()[0]), rtol=0, atol=0)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_torch_compile(fullgraph, monkeypatch):
    runs, run = [], tw._core.cross_entropy.run
    monkeypatch.setattr(tw._core.cross_entropy, "run", lambda *args: runs.append(run(*args)))
    stock, patched = stock_and_patched("gemma2")
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=fullgraph)
    for _ in range(2):
        loss, gradients = step(compiled)
        found = loss, {name.removeprefix("_orig_mod."): x for name, x in gradients.items()}
        assert_same(found, step(stock))
    assert len(runs) == (0 if fullgraph else 2)
    assert_close(compiled(**batch()).logits, stock(**batch()).logits)


def own_batch():
    return {name: x[dist.get_rank() :: 2] for name, x in batch(4).items()}


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
@on_ranks(2)
def test_ddp(options):
    stock, patched = (
        torch.nn.parallel.DistributedDataParallel(x, **options) for x in stock_and_patched()
    )
    for _ in range(2):
        with expect_fusion():
            found = step(patched, own_batch())
        assert_same(found, step(stock, own_batch()))

    def loss_of(outputs):
        return outputs.loss + outputs.logits.square().mean()

    if "static_graph" not in options:
        assert_same(step(patched, own_batch(), loss_of), step(stock, own_batch(), loss_of))


@on_ranks(2)
def test_fsdp():
    from torch.distributed.fsdp import fully_shard

    results = []
    for model in stock_and_patched():
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        fully_shard(model.model.layers[0], mesh=mesh)
        loss, gradients = step(fully_shard(model, mesh=mesh), own_batch())
        results.append((loss, {name: x.full_tensor() for name, x in gradients.items()}))
    assert_same(*results)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
@on_ranks(2)
def test_the_runner(schedule):
    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    model = torch.nn.Sequential(
        torch.nn.Embedding(211, 8), torch.nn.RMSNorm(8), torch.nn.Linear(8, 211)
    )
    ids, labels = batch(8).values()
    stock = copy.deepcopy(model)
    expected = loss(stock(ids), labels)
    expected.backward()
    tw.patch(model)
    plan, stages = pipeline.build(schedule, 2, 4), [model[:1], model[1:]]
    # The check of the loss reads small logits.
    assert_close(
        pipeline.Runner(plan, stages, loss).step(ids, target=labels), expected, check_dtype=False
    )
    model.zero_grad()
    runner = pipeline.Runner(plan, stages, loss, check_loss=False)
    with Operators() as seen:
        assert_close(runner.step(ids, target=labels), expected, check_dtype=False)
    assert seen.fused_the_head() == (dist.get_rank() == 1)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        if any(ours is each for each in runner.parameters()):
            assert_close(ours.grad, theirs.grad)


@on_ranks(2)
def test_the_runner_knows_what_the_operators_mean_divides_by():
    stages, head = [torch.nn.Embedding(211, 8), torch.nn.Linear(8, 8)], torch.randn(211, 8)
    ids, labels = batch(8).values()
    loss = lambda x, y: tw.ops.linear_cross_entropy(x, head, y, z_loss=0.1)  # noqa: E731
    runner = pipeline.Runner(pipeline.build("1f1b", 2, 4), stages, loss, check_loss=False)
    expected = loss(stages[1](stages[0](ids)), labels)
    assert_close(runner.step(ids, target=labels), expected, check_dtype=False)
