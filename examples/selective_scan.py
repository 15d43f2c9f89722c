"""The selective scan of Mamba (Gu and Dao, 2023).

Each channel has a few states, which decay and take in the input at rates that the input chooses:

    h[t] = exp(delta[t] * a) * h[t - 1] + delta[t] * b[t] * x[t]
    y[t] = sum(c[t] * h[t])

Plain PyTorch either takes a step at a time from Python, or writes every h to memory: with 16
states, 16 times the size of x. The kernel holds the states of one channel for 256 steps at a time.

A step is the function h -> decay * h + drive, and two steps in a row are again such a function.
Composing them is associative, which is all that `tw.scan` needs to work on many steps at once.
"""

import torch

import tilewright as tw

Step = tuple[tw.Tile, tw.Tile]


def compose(first: Step, second: Step) -> Step:
    """The (decay, drive) of two steps in a row."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@tw.kernel
def selective_scan(
    x: tw.Tensor, delta: tw.Tensor, a: tw.Tensor, b: tw.Tensor, c: tw.Tensor
) -> tw.Tensor:
    """x and delta are (batch, channels, steps), a is (channels, states), and b and c are
    (batch, states, steps)."""
    assert x.shape == delta.shape, "x and delta need one shape"
    assert b.shape == c.shape == (x.shape[0], a.shape[1], x.shape[2]), "b or c has a wrong shape"
    y = tw.output(x.shape, x.dtype)
    for n, d in tw.grid(x.shape[:2]):
        rates = a[d, :][:, None]
        state = tw.zeros(rates.shape)
        for t in tw.steps(x.shape[2], 256):
            dt = delta[n, d, t]
            steps = tw.exp(dt * rates), dt * x[n, d, t] * b[n, :, t]
            decay, drive = tw.scan(compose, steps, axis=1)
            h = decay * state + drive  # all the steps so far, applied to the state before them
            y[n, d, t] = tw.sum(c[n, :, t] * h, axis=0)
            state = h[:, -1:]
    return y


def reference(
    x: torch.Tensor, delta: torch.Tensor, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor
) -> torch.Tensor:
    y, h = torch.empty_like(x), x.new_zeros(x.shape[0], *a.shape)
    for t in range(x.shape[2]):
        dt = delta[:, :, t, None]
        h = (dt * a).exp() * h + dt * b[:, None, :, t] * x[:, :, t, None]
        y[:, :, t] = (c[:, None, :, t] * h).sum(-1)
    return y


def main() -> None:
    x, delta = torch.randn(2, 24, 333), 0.1 * torch.rand(2, 24, 333)
    a, (b, c) = -torch.rand(24, 16), torch.randn(2, 2, 16, 333)
    y = selective_scan(x, delta, a, b, c)
    torch.testing.assert_close(y, reference(x, delta, a, b, c), rtol=1e-4, atol=1e-4)
    print("selective_scan matches PyTorch")


if __name__ == "__main__":
    main()
