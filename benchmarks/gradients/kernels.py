"""Forward kernels, beside those of the examples."""

import math

import tilewright as tw


@tw.kernel
def swiglu(gate: tw.Tensor, up: tw.Tensor) -> tw.Tensor:
    y = tw.output(gate.shape, gate.dtype)
    for i in tw.tiles(gate.shape[0]):
        v = gate[i]
        y[i] = v * tw.sigmoid(v) * up[i]
    return y


@tw.kernel
def geglu(gate: tw.Tensor, up: tw.Tensor) -> tw.Tensor:
    y = tw.output(gate.shape, gate.dtype)
    for i in tw.tiles(gate.shape[0]):
        v = gate[i]
        y[i] = 0.5 * v * (1 + tw.erf(v * math.sqrt(0.5))) * up[i]
    return y


TAPS = tuple((row, column) for row in range(3) for column in range(3))


@tw.kernel
def blur(x: tw.Tensor, weight: tw.Tensor) -> tw.Tensor:
    y = tw.output((x.shape[0] - 2, x.shape[1] - 2), x.dtype)
    for i, j in tw.tiles(y.shape):
        y[i, j] = sum(weight[row, column] * x[i + row, j + column] for row, column in TAPS)
    return y


def earlier(x: tw.Tensor, n: int, channel: int, t: tw.Span, delay: int) -> tw.Tile:
    return tw.load(x, (n, channel, t - delay), where=t.index >= delay)


@tw.kernel
def causal_convolution(x: tw.Tensor, weight: tw.Tensor) -> tw.Tensor:
    """Mamba's: four taps for each channel of a (batch, channels, steps) signal, and then SiLU."""
    y = tw.output(x.shape, x.dtype)
    for n, channel in tw.grid(x.shape[:2]):
        for t in tw.tiles(x.shape[2]):
            v = sum(weight[channel, k] * earlier(x, n, channel, t, k) for k in (0, 1, 2, 3))
            y[n, channel, t] = v * tw.sigmoid(v)
    return y
