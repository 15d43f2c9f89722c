"""Whatever a trace read is guarded, like calls share a specialisation, and those are bounded."""

import dataclasses
import functools
import gc
import types
import typing
import warnings
import weakref

import numpy as np
import pytest

import tilewright as tw

STATE = types.SimpleNamespace(value=2)


class Dial:
    """All that it says depends on STATE."""

    def __bool__(self):
        return STATE.value > 2

    def __len__(self):
        return STATE.value

    def __index__(self):
        return STATE.value

    def __float__(self):
        return float(STATE.value)

    def __neg__(self):
        return STATE.value

    def __mul__(self, other):
        return other * STATE.value

    __rmul__ = __mul__

    def __eq__(self, other):
        return other == STATE.value

    def __lt__(self, other):
        return STATE.value < other

    def __hash__(self):
        return STATE.value

    def __contains__(self, item):
        return item == STATE.value

    def __iter__(self):
        yield STATE.value

    def __reversed__(self):
        yield STATE.value

    def __getitem__(self, key):
        return key + STATE.value

    def __format__(self, spec):
        return "x" * STATE.value

    def __repr__(self):
        return "x" * STATE.value

    def __getattr__(self, name):
        if name != f"has_{STATE.value}":
            raise AttributeError(name)
        return STATE.value

    @property
    def fresh(self):
        return [Point(STATE.value)]


class Point(typing.NamedTuple):
    at: float

    @property
    def moved(self):
        return self.at + STATE.value

    def __add__(self, other):
        return self.at + other + STATE.value


def distance(v):
    return abs(v - STATE.value)


dial, point = Dial(), Point(0)

USES = [
    lambda v: 3 if dial else 2,
    lambda v: 2 + ((dial and 1) or 0),
    lambda v: len(dial),
    lambda v: (0, 1, 2, 3)[dial],
    lambda v: len(range(dial)),
    lambda v: float(dial),
    lambda v: np.sqrt(float(dial) ** 2),
    lambda v: -dial,
    lambda v: dial * 1,
    lambda v: dial * v,
    lambda v: v * dial,
    lambda v: sum([dial * 1]),
    lambda v: 2 + (dial == 3),
    lambda v: 2 + ([dial] == [3]),
    lambda v: 2 + (dial in (3,)),
    lambda v: 3 - (dial < 3),
    lambda v: {2: 2, 3: 3}[dial],
    lambda v: dict([(3, 3), (dial, 2)])[3] * -1 + 5,
    lambda v: 2 + (3 in dial),
    lambda v: 2 + (v + 2 in dial),
    lambda v: sum(dial),
    lambda v: max(*dial, 0),
    lambda v: next(reversed(dial)),
    lambda v: dial[0],
    lambda v: dial[v - 1],
    lambda v: len(f"{dial}"),
    lambda v: len(f"{dial!r}"),
    lambda v: len(f"{[dial]}") - 2,
    lambda v: len("{}".format(dial)),  # noqa: UP032
    lambda v: len("%s" % (dial,)),  # noqa: UP031
    lambda v: len(str(dial)),
    lambda v: 2 + hasattr(dial, "has_3"),
    lambda v: getattr(dial, "has_3", 2),
    lambda v: dial.fresh[0].at,
    lambda v: point.moved,
    lambda v: Point(v - 1).moved,
    lambda v: point + 0,
    lambda v: Point(v) + -1,
    lambda v: min((2, 3), key=distance),
    lambda v: sorted([2, 3], key=distance)[0],
    lambda v: min((v + 1, v + 2), key=distance),
    lambda v: next(filter(lambda u: not distance(u), (2, 3))),
]


@tw.kernel
def apply(x, y, f: tw.Const):
    y[0] = f(x[0])


def applied(f, kernel=apply):
    y = np.zeros(1)
    kernel.check(np.ones(1), y, f)
    return y[0]


def fresh(kernel):
    return tw.kernel(kernel.__wrapped__)


@pytest.mark.parametrize("use", USES)
def test_special_methods_properties_and_keys_are_guarded(use, monkeypatch):
    kernel = fresh(apply)
    for value in (2, 3, 2, 3):
        monkeypatch.setattr(STATE, "value", value)
        assert applied(use, kernel) == use(1) == value
    assert len(kernel._specialisations) == 2


@dataclasses.dataclass(frozen=True)
class Config:
    gain: object


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Config, lambda config: config.gain),
        (lambda v: Config((Config(v),)), lambda config: config.gain[0].gain),
        (Point, lambda point: point.at),
        (lambda v: frozenset([v]), max),
        (lambda v: lambda: v, lambda f: f()),
        (lambda v: lambda u=v: u, lambda f: f()),
        (lambda v: functools.partial(max, v, v), lambda f: f()),
        (lambda v: complex(v, 0), lambda z: z.real),
    ],
)
def test_constants_that_compare_equal_but_differ(wrap, unwrap):
    def describe(y, constant: tw.Const):
        value = unwrap(constant)
        y[0], y[1] = value, isinstance(value, bool) + 2 * isinstance(value, float)

    kernel = tw.kernel(describe)
    for value in (1, True, 1.0, 0.0, -0.0, np.float32(0.0), np.float32(-0.0)):
        y, expected = np.zeros(2), np.zeros(2)
        kernel.check(y, wrap(value))
        describe(expected, wrap(value))
        assert y.tobytes() == expected.tobytes()


def test_a_constant_object_that_changes():
    settings = Config([1])
    use = functools.partial(lambda config, v: v * config.gain[0], settings)
    assert applied(use) == 1
    settings.gain[0] = 5
    assert applied(use) == 5


def test_a_shape_that_is_a_subclass_of_list():
    shape = type("FromConfig", (list,), {})([2])
    use = lambda v: tw.sum(tw.full(shape, v))  # noqa: E731
    assert applied(use) == 2
    shape[0] = 3
    assert applied(use) == 3


def test_equal_lambdas_share_a_specialisation():
    kernel = fresh(apply)
    for scale in [2, 3, 2.0] * 3:
        assert applied(lambda v: v * scale, kernel) == scale  # noqa: B023
        assert applied((lambda k: lambda v: v + k[0])([scale]), kernel) == scale + 1
    assert len(kernel._specialisations) == 6


def test_objects_that_behave_alike_are_still_not_identical():
    first, second = ((lambda v: v) for _ in range(2))
    default = tuple(range(3))

    @tw.kernel
    def which(y, f: tw.Const, t: tw.Const):
        y[0] = f(1) * (f is first) + 2 * (f in {second: 0}) + 4 * (t is default)

    y = np.zeros(1)
    for f, t, expected in [(first, default, 5), (second, default, 6), (first, (0, 1, 2), 1)] * 2:
        which.check(y, f, t)
        assert y[0] == expected


def test_two_names_that_stop_sharing_a_list():
    one = other = [1]
    use = lambda v: one[0] + 10 * other[0]  # noqa: E731
    assert applied(use) == 11
    other = [2]
    assert applied(use) == 21


def test_a_name_added_to_the_builtins(monkeypatch):
    use = lambda v: GAIN  # noqa: E731, F821
    for gain in (2, 3):
        monkeypatch.setattr("builtins.GAIN", gain, raising=False)
        assert applied(use) == gain


def test_a_kernel_keeps_no_constant_alive_and_is_collected():
    kernel, config = fresh(apply), Config(2)
    assert applied(functools.partial(lambda given, v: given.gain, config), kernel) == 2
    references = weakref.ref(config), weakref.ref(kernel)
    del config
    gc.collect()
    assert references[0]() is None
    del kernel
    gc.collect()
    assert references[1]() is None


def by_constant(y, n, step: tw.Const):
    y[0] = step


def by_global(y, n, step: tw.Const):
    y[0] = STATE.value


def by_size(y, n, step: tw.Const):
    y[0] = tw.static(n)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (by_constant, "the tw.Const 'step'"),
        (by_global, "the global 'STATE'"),
        (by_size, "the static size n"),
    ],
)
def test_specialisations_are_bounded_with_one_warning(function, cause, monkeypatch):
    kernel, y = tw.kernel(function), np.zeros(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in [*range(300), 0]:
            monkeypatch.setattr(STATE, "value", step)
            kernel.check(y, step, step if function is by_constant else 0)
            assert y[0] == step
    (warning,) = caught
    assert f"since {cause} keeps changing" in str(warning.message)
    assert len(kernel._specialisations) == 256
