"""Every causal language model of transformers, patched and stock. `--slow` runs them all."""

import functools
import random

import pytest
from torch.testing import assert_close

import tilewright as tw
from patching.tiny_models import CAUSAL_TYPES, Operators, gradient_error, step, tiny

SAMPLE = random.Random(0).sample(CAUSAL_TYPES, 16)


@functools.cache
def is_fused(model_type):
    """None if the stock model cannot train from a tiny configuration."""
    try:
        expected = step(tiny(model_type))  # not the one to patch: a first call changes some models
    except Exception:
        return None
    model = tiny(model_type)
    patch = tw.patch(model)
    with Operators() as seen:
        found = step(model)
    assert_close(found[0], expected[0], rtol=1e-5, atol=0)
    if not gradient_error(found, expected) <= 1e-4:
        # A few tiny models magnify rounding so much that the stock one is that far out itself.
        exact = step(tiny(model_type).double())
        assert gradient_error(found, exact) <= 2 * gradient_error(expected, exact) <= 2e-3
    assert seen.fused_the_head() == any("head," in text for text in patch.replaced.values())
    return seen.fused_the_head()


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(each, marks=() if each in SAMPLE else pytest.mark.slow) for each in CAUSAL_TYPES],
)
def test_the_loss_and_the_gradients_are_the_stock_ones(model_type):
    if is_fused(model_type) is None:
        pytest.skip("it does not build from a tiny configuration")


@pytest.mark.parametrize(
    ("types", "share"),
    [(SAMPLE, 0.7), pytest.param(CAUSAL_TYPES, 0.9, marks=pytest.mark.slow)],
    ids=["sample", "all"],
)
def test_most_models_build_and_most_heads_are_fused(types, share):
    built = [found for found in map(is_fused, types) if found is not None]
    assert len(built) >= share * len(types) and sum(built) >= share * len(built)
