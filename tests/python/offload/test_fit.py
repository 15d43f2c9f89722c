"""`tw.fit`: the cap, measured by the kernel in a process of its own, and the report."""

import copy
import gc
import json
import re
import time
import xml.etree.ElementTree
from collections import defaultdict

import pytest
import torch
from torch import nn

import tilewright as tw
from offload.helpers import IMPORTABLE, assert_identical, needs_proc, open_files, worker_threads
from support import processes
from tilewright import _core

pytestmark = needs_proc

MIB = 1 << 20

SCRIPT = """
import json, os, warnings, zlib
import torch
from torch import nn
from whole_stack import peak_memory, reset_peak_memory

torch.set_num_threads(1)
torch.manual_seed(0)
layers = [each for _ in range(12) for each in (nn.Linear(32, 32), nn.LayerNorm(32), nn.SiLU())]
model = nn.Sequential(*layers, nn.Linear(32, 128))
model.register_parameter("large", nn.Parameter(torch.ones(4 << 20)))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

def step(rows):
    loss = nn.functional.cross_entropy(model(torch.randn(rows, 32)), torch.randint(128, [rows]))
    (loss + model.large.sum()).backward()

step(2)
optimizer.zero_grad()
before, steps = reset_peak_memory(), []
growth = json.loads(os.environ["GROWTH"])
fitted = growth is not None and tw.fit(model, before + growth, optimizer)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for microbatches in json.loads(os.environ["ROWS"]):
        for rows in microbatches:
            step(rows)
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"growth": peak_memory() - before})
        if fitted:
            report = fitted.report()
            saved = report.activations
            steps[-1] |= {"left": saved.bytes_moved + saved.bytes_recomputed, "peak": report.peak}
digest = zlib.crc32(b"".join(each.detach().numpy().tobytes() for each in model.parameters()))
print(json.dumps([steps, digest, before, [str(each.message) for each in caught]]))
"""

SHORT, LONG = 1 << 14, 1 << 15  # an activation is 2 or 4 MiB


def run(folder, growth, rows):
    settings = {"GROWTH": json.dumps(growth), "ROWS": json.dumps(rows), **IMPORTABLE}
    return json.loads(processes.run_script(folder, SCRIPT, **settings))


def test_the_cap_holds_from_the_first_step_and_for_a_longer_batch(tmp_path):
    rows = [[SHORT], [SHORT], [LONG], [LONG], [SHORT, LONG - 999], [LONG]]
    plain, expected, _, _ = run(tmp_path, None, rows)
    growth = 130 * MIB
    steps, digest, before, warned = run(tmp_path, growth, rows)
    assert plain[-1]["growth"] > 1.6 * growth
    assert steps[-1]["growth"] <= growth
    assert (digest, warned) == (expected, [])
    assert steps[3]["left"] < steps[2]["left"]  # what is spare gets used
    # The report also counts the pages of reads under way, which the kernel has yet to hand out.
    assert steps[-1]["growth"] - MIB <= max(each["peak"] for each in steps) - before <= growth


@pytest.mark.slow
def test_an_impossible_cap_gets_one_warning_whose_figure_holds(tmp_path):
    rows = [[LONG]] * 3
    _, expected, before, (warning,) = run(tmp_path, MIB, rows)
    assert re.search(
        r"16\S* MiB of weights, 16\S* MiB of gradients.* temporaries of up to .*, in ", warning
    )
    growth = int(re.search(r"least that would do is (\d+) MiB", warning)[1]) * MIB - before
    steps, digest, _, warned = run(tmp_path, growth, rows)
    assert 0.6 * growth < steps[-1]["growth"] <= growth
    assert (digest, warned) == (expected, [])


def network():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Dropout(0.1)) for _ in range(4))
    return nn.Sequential(*blocks)


def train(model, optimizer, steps=3):
    torch.manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(256, 128)).square().mean().backward()
        optimizer.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("memory", [None, "1TB"])
def test_with_room_for_everything_nothing_moves(memory, tmp_path):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    fitted = tw.fit(model, memory=memory, optimizer=optimizer, to=tmp_path)
    train(model, optimizer)
    report = fitted.report()
    assert open_files(tmp_path) == [] and type(optimizer.state) is defaultdict
    assert report.activations.bytes_recomputed == 0
    assert report.activations.peak_resident == report.activations.bytes_saved > 0
    assert report.peak < report.memory == fitted.memory
    assert memory or fitted.memory < report.peak + _core.offload.available_memory()


@pytest.mark.filterwarnings("ignore:the step does not fit")
def test_the_report_says_where_the_memory_went():
    class Wasteful(nn.Module):
        def forward(self, x):
            y = x.sin()
            waste = torch.ones(40 * MIB // 4)
            time.sleep(0.05)
            return y + waste[0]

    model = network()
    model[2].add_module("<odd>", Wasteful())
    optimizer = torch.optim.AdamW(model.parameters())
    fitted = tw.fit(model, 0, optimizer)
    assert repr(fitted.report()) == "No training step has run yet."
    train(model, optimizer)
    report, weights = fitted.report(), 4 * 129 * 128 * 4
    assert (report.weights, report.gradients) == (weights, weights)
    assert report.optimizer_state == 2 * weights + 8 * 4
    assert report.temporary == pytest.approx(40 * MIB, rel=0.1)
    assert report.temporary_module == "2.<odd> (Wasteful)"
    assert report.least >= report.peak > report.other > 0
    assert report.seconds > 0.05 and report.predicted_seconds > 0.05
    for text in "weights", "gradients", "optimizer state", "kept", "moved", "recomputed", "#", "fb":
        assert text in repr(report)
    picture = xml.etree.ElementTree.fromstring(report.svg())
    assert "memory, MiB" in "".join(picture.itertext())


@pytest.mark.filterwarnings("ignore:the step does not fit")
def test_the_same_weights_and_nothing_left_behind(tmp_path):
    stock, model = network(), network()
    theirs, ours = (torch.optim.AdamW(each.parameters()) for each in (stock, model))
    gc.collect()
    threads = worker_threads()
    tw.fit(model, "1TB", ours)
    fitted = tw.fit(model, 0, ours, tmp_path)  # it replaces the first
    train(stock, theirs), train(model, ours)
    assert_identical(model.state_dict(), stock.state_dict())
    assert fitted.report().activations.bytes_moved > 0 and worker_threads() == threads
    model(torch.randn(256, 128))  # a forward that has no backward
    assert worker_threads() == threads
    twin = copy.deepcopy(model)
    train(twin, torch.optim.SGD(twin.parameters()))
    assert fitted.report().activations.step == 4

    fitted.remove(), fitted.remove()
    assert "forward" not in vars(model) and "step" not in vars(ours)
    del fitted, twin
    gc.collect()
    assert open_files(tmp_path) == []


@pytest.mark.filterwarnings("ignore:the step does not fit")
def test_an_exception_in_forward_leaves_no_mode_behind():
    model = network()
    tw.fit(model, 0)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(3, 5))
    assert torch._C._len_torch_dispatch_stack() == 0
    model(torch.ones(256, 128)).sum().backward()


def test_bad_arguments():
    model = network()
    with pytest.raises(tw.ArgumentError, match=r"takes a torch\.nn\.Module, not a str"):
        tw.fit("model")
    with pytest.raises(tw.ArgumentError, match=r'memory is .*"1.5 GiB"'):
        tw.fit(model, "lots")
    with pytest.raises(tw.ArgumentError, match="optimizer is a type"):
        tw.fit(model, optimizer=torch.optim.SGD)
    with pytest.raises(tw.ArgumentError, match="exists and is writable"):
        tw.fit(model, to="/absent")
    with pytest.raises(tw.ArgumentError, match="not on meta"):
        tw.fit(nn.Linear(2, 2, device="meta"))
    assert "forward" not in vars(model)
