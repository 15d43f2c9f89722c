"""The launch path, from DLPack to cuLaunchKernel, against the double of the driver."""

import threading

import numpy as np
import pytest
import torch

import emulation
import tilewright as tw
from emulation import compiler, nvrtc, on_gpu
from project import test_docs

pytestmark = pytest.mark.usefixtures("double")

WAITS = ("cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize", "cuMemFreeHost")


@tw.kernel
def triple(x, y):
    for i in tw.tiles(x.shape[0]):
        y[i] = 3 * x[i]


@tw.kernel
def gather(x, index, y):
    for i in tw.tiles(index.shape[0]):
        y[i] = x[index[i]]


@tw.kernel
def add_all(xs, y):
    for i in tw.tiles(y.shape[0]):
        total = tw.zeros((i,), tw.float32)
        for k in range(len(xs)):
            total += xs[k][i]
        y[i] = total


@tw.kernel
def show(x):
    for i in tw.grid(1):
        print("row", i, x[:], x[0])


@tw.kernel
def through_scratch(x, y, size: tw.Const[int]):
    for _ in tw.grid(1):
        local = tw.scratch(size, tw.float32)
        local[:] = tw.arange(size).to(tw.float32)
        y[:] = local[x[:]]


def vectors(n=100):
    return torch.arange(1.0, n + 1), torch.zeros(n)


def test_a_launch_only_queues_work(double):
    x, y = vectors()
    before = [double.count(name) for name in WAITS]
    triple(on_gpu(x), on_gpu(y))
    add_all(on_gpu([x, y]), on_gpu(x))
    assert [double.count(name) for name in WAITS] == before
    assert not y.any()
    assert y._version == 1
    tw.synchronize()
    assert torch.equal(x, 4 * vectors()[0])


def test_it_uses_pytorchs_current_stream(double):
    x, y = vectors()
    double.current_stream = double.stream()
    double.fill(x.data_ptr(), 0, 40, double.current_stream)
    triple(on_gpu(x), on_gpu(y))
    double.synchronize(0)
    assert not y.any()
    double.synchronize(double.current_stream)
    assert y[8:12].tolist() == [0, 0, 33, 36]


def test_other_libraries_are_told_the_stream(double):
    x, y = vectors()
    alone = on_gpu(x.numpy())
    triple(alone, on_gpu(y.numpy()))
    assert alone.streams == [1]
    tw.synchronize()

    double.current_stream = double.stream()
    first, second = on_gpu(x.numpy()), on_gpu(x.numpy())
    triple(first, on_gpu(y))
    triple(on_gpu(y), second)
    assert first.streams[-1:] == second.streams == [double.current_stream]
    double.synchronize(double.current_stream)
    assert torch.equal(x, 9 * vectors()[0])


def test_it_uses_the_tensors_card_and_restores_the_context(double):
    x, y = vectors()
    triple(on_gpu(x, card=1), on_gpu(y, card=1))
    double.call("cuCtxSynchronize", card=0)
    assert not y.any()
    double.call("cuCtxSynchronize", card=1)
    assert torch.equal(y, 3 * x)
    assert double.count("cuCtxPushCurrent_v2") == double.count("cuCtxPopCurrent_v2")


def test_any_thread_may_launch():
    pairs = [vectors(n) for n in range(1, 9)]
    threads = [threading.Thread(target=triple, args=on_gpu(pair)) for pair in pairs]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    tw.synchronize()
    assert all(torch.equal(y, 3 * x) for x, y in pairs)


def test_a_graph_captures_even_a_first_call(double):
    fresh = tw.kernel(add_all.__wrapped__)
    xs, y = list(torch.ones(300, 5)), torch.zeros(5)
    index, picked = torch.tensor([4, 0]), torch.zeros(2)
    with double.capture() as replay:
        fresh(on_gpu(xs), on_gpu(y))
        tw.kernel(gather.__wrapped__)(*on_gpu([y, index, picked]))
    tw.synchronize()
    assert not y.any()
    for total in (300, 301):
        replay()
        tw.synchronize()
        assert picked.tolist() == [total, total]
        xs[299] += 1

    index[1] = 5
    replay()
    with pytest.raises(tw.ArgumentError, match="index 5 is out of range"):
        tw.synchronize()


def test_the_workspace_is_given_back(double):
    x, y = vectors()
    before = double.count("cuMemAllocFromPoolAsync")
    emulation.run(add_all, [x, x, x], y)
    assert torch.equal(y, 3 * x)
    assert double.count("cuMemAllocFromPoolAsync") == before + 1
    assert double.count("device bytes") == 0

    double.set("cuLaunchKernel", 701)
    with pytest.raises(tw.Error, match="cuLaunchKernel failed: status 701"):
        emulation.run(add_all, [x, x, x], y)
    assert double.count("device bytes") == 0


def test_no_memory_for_the_workspace(double):
    x, y = vectors()
    double.set("cuMemAllocFromPoolAsync", 2)
    with pytest.raises(tw.Error, match=r"not enough memory on cuda:0 for \d+ bytes.*empty_cache"):
        emulation.run(add_all, [x, x], y)
    assert not y.any()
    assert y._version == 0


def test_a_bad_index_is_skipped_and_reported_once_by_synchronize():
    x, index, y = torch.tensor([5.0, 6.0]), torch.tensor([1, 2**40, 0]), torch.ones(3)
    gather(*on_gpu([x, index, y]))
    with pytest.raises(tw.ArgumentError) as failure:
        tw.synchronize()
    for part in (
        f"index {2**40} is out of range",
        "y[i] = x[index[i]]",
        "call of gather on cuda:0",
    ):
        assert part in str(failure.value)
    assert y.tolist() == [6, 0, 5]
    tw.synchronize()


def test_a_fault_that_has_arrived_stops_the_next_launch(double):
    x, y = vectors()
    for _ in range(400):  # round the ring of messages
        tensors = on_gpu([x, torch.tensor([-1]), torch.ones(1)])
        gather(*tensors)
        double.synchronize()
        with pytest.raises(tw.ArgumentError, match="earlier call of gather"):
            triple(on_gpu(x), on_gpu(y))
    tw.synchronize()
    assert not y.any()
    assert y._version == 0


def test_prints_are_the_cpus_and_arrive_with_synchronize(capsys):
    x = torch.tensor([1.5, -0.0, float("inf")])
    show(x)
    expected = capsys.readouterr().out
    show(on_gpu(x))
    show(on_gpu(x))
    assert capsys.readouterr().out == ""
    tw.synchronize()
    assert capsys.readouterr().out == 2 * expected


def test_lost_prints_are_mentioned(capsys):
    x = torch.zeros(50_000)
    for _ in range(3):
        show(on_gpu(x))
    tw.synchronize()
    assert "dropped some lines" in capsys.readouterr().out.splitlines()[-1]
    emulation.run(show, x + 7)
    assert capsys.readouterr().out.startswith("row 0 [7")


@pytest.mark.parametrize(
    ("cards", "message"),
    [
        ((None, 0, 0), "xs.1. is on cuda:0, but xs.0. is on the CPU"),
        ((0, 0, None), "y is on the CPU, but xs.0. is on cuda:0"),
        ((0, 0, 1), "y is on cuda:1, but xs.0. is on cuda:0"),
    ],
)
@pytest.mark.parametrize("call", [add_all, add_all.check])
def test_tensors_on_different_devices_are_refused(call, cards, message):
    tensors = torch.ones(3, 4)
    *xs, y = (
        x if card is None else on_gpu(x, card) for x, card in zip(tensors, cards, strict=True)
    )
    with pytest.raises(tw.ArgumentError, match=message + "; move"):
        call(xs, y)
    assert (tensors == 1).all()


def test_a_card_that_is_not_there():
    with pytest.raises(tw.Error, match="no cuda:7, since the driver shows 2 GPUs"):
        triple(*on_gpu(vectors(), card=7))


def test_an_old_card_is_refused_and_nothing_runs_on_the_cpu(double):
    x, y = vectors()
    double.set("architecture", 75)
    with pytest.raises(tw.Error, match=r"sm_75\) is too old: kernels need sm_80"):
        tw.kernel(triple.__wrapped__)(on_gpu(x), on_gpu(y))
    assert not y.any()


def test_scratch_may_fill_shared_memory_but_not_exceed_it(double):
    index, y = torch.tensor([49_999, 7]), torch.zeros(2)
    emulation.run(through_scratch, index, y, 50_000)
    assert y.tolist() == [49_999, 7]
    assert double.count("last shared bytes") >= 200_000
    with pytest.raises(tw.ArgumentError, match=r"shared memory"):
        emulation.run(through_scratch, index, y, 60_000)


def test_the_cache_is_shared_and_nvrtc_gets_the_options_that_tests_use(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    compiler.options_seen.clear()
    x, y = vectors()
    for _ in range(2):
        emulation.run(tw.kernel(triple.__wrapped__), x, y.zero_())
        assert torch.equal(y, 3 * x)
    assert compiler.options_seen == [["--gpu-architecture=sm_90", *nvrtc.OPTIONS]]
    assert len(list(tmp_path.glob("*.kernel"))) == 1


def test_the_text_that_runs_is_the_source_and_tests_can_edit_it():
    x, y = vectors()
    with emulation.recorded() as sources:
        emulation.run(triple, x, y)
    assert sources == [triple.source(x, y, target="cuda")]
    with emulation.edited(lambda text: text.replace("\nSTAGE(", "\n#define mul add\nSTAGE(")):
        emulation.run(triple, x, y)
    assert torch.equal(y, 3 + x)


def test_check_copies_tensors_out_and_back(double):
    memory = torch.arange(12.0)
    x, y = memory[:6:2], memory[1:6:2]
    double.current_stream = double.stream()
    double.fill(memory.data_ptr() + 8, 0, 4, double.current_stream)
    golden = torch.tensor([0.0, 0, 12])
    triple.check(on_gpu(x), on_gpu(y), expect={"y": on_gpu(golden)})
    triple.check(on_gpu(y), on_gpu(y), expect={"y": 3 * golden})
    assert memory.tolist() == [0, 0, 0, 0, 4, 36, *range(6, 12)]

    before = double.count("host bytes")
    with pytest.raises(tw.CheckError):
        triple.check(on_gpu(x), on_gpu(y), expect={"y": np.ones(3, np.float32)})
    assert y.tolist() == [0, 0, 12]
    assert double.count("host bytes") == before


def test_check_reports_an_earlier_fault():
    tensors = on_gpu([torch.ones(1), torch.tensor([3]), torch.ones(1)])
    gather(*tensors)
    with pytest.raises(tw.ArgumentError, match="earlier call of gather"):
        triple.check(*on_gpu(vectors()))


def test_the_runner_for_real_gpus_keeps_views_and_aliases(double, monkeypatch):
    def allocate(size, dtype, device):
        room = torch.zeros(size, dtype=dtype)
        double.declare(room.data_ptr(), room.data_ptr() + size)
        return room

    monkeypatch.setattr(torch, "empty", allocate)
    memory = np.arange(8, dtype=np.float32)
    y = torch.from_numpy(memory)[1::2]
    emulation.run_on_real_gpu(add_all, [memory[6::-2], y], y=y)
    assert memory.tolist() == [0, 7, 2, 7, 4, 7, 6, 7]


def test_the_manuals_example_runs(tmp_path, capsys, monkeypatch):
    kernel = tw.kernel
    monkeypatch.setattr(tw, "kernel", lambda f: lambda *args: kernel(f)(*on_gpu(args)))
    test_docs.test_the_examples_run(test_docs.DOCS / "cuda.md", tmp_path, capsys, monkeypatch)
