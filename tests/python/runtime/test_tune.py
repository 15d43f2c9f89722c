"""Whichever setting wins, it is the one used and remembered. tests/cpp tests the search itself."""

import numpy as np
import pytest
import torch

import emulation
import tilewright as tw


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))


def kernel_that_records_its_setting():
    """A new kernel, as another process would make it. It writes down its own setting."""

    @tw.kernel
    def kernel(out, block: tw.Const[int] = -1):
        assert block != 13, "13 is unlucky"
        for i in tw.tiles(out.shape[0]):
            out[i] = i.size * 100 + block

    return kernel


def setting_used(call, length, **constants):
    out = np.zeros(length, np.int64)
    call(out, **constants)
    return divmod(int(out[0]), 100)


def test_the_winner_is_used_for_similar_sizes_and_remembered():
    kernel, out = kernel_that_records_its_setting(), np.zeros(1 << 18, np.int64)
    untuned = setting_used(kernel, 1 << 19, block=5)
    choices = {"block": [13, 2, 3]}
    best = kernel.tune(out, choices=choices, seconds=600)
    assert not out.any()
    assert best.choices in ({"block": 2}, {"block": 3})
    assert best.trials >= 6
    assert 0 < best.seconds <= best.untuned_seconds
    winner = (*best.tile_sizes, best.choices["block"])
    assert setting_used(kernel, 1 << 18) == setting_used(kernel, 200_000) == winner
    assert setting_used(kernel.check, 1 << 18) == winner
    assert (
        setting_used(kernel, 1 << 19, block=5) == setting_used(kernel, 1 << 18, block=5) == untuned
    )
    assert setting_used(kernel, 1 << 19)[1] == 99  # the default

    later = kernel_that_records_its_setting()
    recalled = later.tune(out, choices=choices)
    assert (recalled.trials, recalled.choices) == (0, best.choices)
    assert setting_used(later, 1 << 18) == winner
    assert later.tune(out, choices=choices, again=True, seconds=1e-9).trials == 1
    assert later.tune(out, choices={"block": [3]}, seconds=1e-9).choices == {"block": 3}


@tw.kernel
def count_once(x, y):
    for i in tw.tiles(x.shape[0]):
        assert x[i] == 7, "a trial saw the last one's writes"
        y[i] = x[i] + 1


def test_each_trial_in_place_starts_from_the_callers_data():
    x = torch.full((5000,), 7)[::2]
    assert count_once.tune(x, x, seconds=1e-9).trials == 1
    assert (x == 7).all()
    assert x._version == 0


def test_on_a_gpu(double):
    x = torch.full((300,), 7)
    on_gpu = emulation.on_gpu(x)
    assert count_once.tune(on_gpu, on_gpu, seconds=1e-9).trials == 1
    tw.synchronize()
    assert (x == 7).all()


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    x = np.full(9, 7)
    count_once.tune(x, x, seconds=1e-9)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    count_once.tune(x, x, seconds=1e-9, again=True)
    assert "tuning count_once" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"choices": {"out": [1]}}, "the Const parameters are: block"),
        ({"choices": {"block": []}}, "must list some values"),
        ({"choices": {"block": 4}}, "must list some values"),
        ({"choices": [4]}, "must be like"),
        ({"choices": {"block": [4]}, "block": 4}, "leave it out"),
        ({"choices": {"block": ["a"]}}, "must be an int"),
        ({"seconds": 0}, "must be positive"),
        ({"seconds": float("nan")}, "must be positive"),
        ({"seconds": "1"}, "must be a number"),
        ({"blok": 4}, "unexpected keyword"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(tw.ArgumentError, match=message):
        kernel_that_records_its_setting().tune(np.zeros(4, np.int64), **options)
