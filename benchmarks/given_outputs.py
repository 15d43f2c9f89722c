"""Kernels that are given their outputs, so that a timing or a count is of the kernel alone.

The compiler's tests use them too, since they choose the memory of every tensor.
"""

import math

import tilewright as tw
from attention import weigh
from layer_norm import standardise


@tw.kernel
def gelu(x: tw.Tensor, y: tw.Tensor) -> None:
    """y = gelu(x), in the tanh form, for vectors."""
    assert x.shape == y.shape, f"x has shape {x.shape}, but y has {y.shape}"
    for i in tw.tiles(x.shape[0]):
        v = x[i]
        y[i] = 0.5 * v * (1 + tw.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)))


@tw.kernel
def softmax(x: tw.Tensor, y: tw.Tensor) -> None:
    """Each row of y is the softmax of that row of x. y may be x itself."""
    assert x.shape == y.shape, f"x has shape {x.shape}, but y has {y.shape}"
    for rows in tw.tiles(x.shape[0]):
        v = x[rows, :]
        e = tw.exp(v - tw.max(v, axis=-1, keepdims=True))
        y[rows, :] = e / tw.sum(e, axis=-1, keepdims=True)


@tw.kernel
def rms_norm(x: tw.Tensor, weight: tw.Tensor, y: tw.Tensor, eps: float) -> None:
    assert x.shape == y.shape, f"x has shape {x.shape}, but y has {y.shape}"
    for rows in tw.tiles(x.shape[0]):
        v = x[rows, :]
        y[rows, :] = v * tw.rsqrt(tw.mean(v * v, axis=-1, keepdims=True) + eps) * weight[:]


@tw.kernel
def layer_norm(x: tw.Tensor, weight: tw.Tensor, bias: tw.Tensor, y: tw.Tensor, eps: float) -> None:
    assert x.shape == y.shape, f"x has shape {x.shape}, but y has {y.shape}"
    for rows in tw.tiles(x.shape[0]):
        normal, _ = standardise(x[rows, :], eps)
        y[rows, :] = normal * weight[:] + bias[:]


@tw.kernel
def layer_norm_backward(
    x: tw.Tensor,
    weight: tw.Tensor,
    dy: tw.Tensor,
    dx: tw.Tensor,
    dweight: tw.Tensor,
    dbias: tw.Tensor,
    eps: float,
) -> None:
    """Writes dx, and adds to dweight and dbias."""
    assert x.shape == dy.shape == dx.shape, "x, dy and dx need one shape"
    for rows in tw.tiles(x.shape[0]):
        normal, scale = standardise(x[rows, :], eps)
        upstream = dy[rows, :]
        dnormal = upstream * weight[:]
        along = tw.mean(dnormal * normal, axis=-1, keepdims=True)
        dx[rows, :] = scale * (dnormal - tw.mean(dnormal, axis=-1, keepdims=True) - normal * along)
        tw.accumulate(dweight, ..., tw.sum(upstream * normal, axis=0))
        tw.accumulate(dbias, ..., tw.sum(upstream, axis=0))


@tw.kernel
def cross_entropy(
    logits: tw.Tensor,
    targets: tw.Tensor,
    losses: tw.Tensor,
    log_totals: tw.Tensor,
    ignore_index: int = -100,
) -> None:
    """Writes each row's loss, and its logsumexp for the backward pass."""
    assert targets.shape[0] == logits.shape[0], "each row of logits needs one target"
    for rows in tw.tiles(logits.shape[0]):
        target = targets[rows]
        counts = target != ignore_index
        chosen = tw.load(logits, (rows.index, target), where=counts)
        log_total = tw.logsumexp(logits[rows, :], axis=-1)
        losses[rows] = tw.where(counts, log_total - chosen, 0)
        log_totals[rows] = log_total


@tw.kernel
def cross_entropy_backward(
    logits: tw.Tensor,
    targets: tw.Tensor,
    log_totals: tw.Tensor,
    dlosses: tw.Tensor,
    dlogits: tw.Tensor,
    ignore_index: int = -100,
) -> None:
    """dlogits may be logits itself, since each iteration touches only its own rows."""
    assert logits.shape == dlogits.shape, "logits and dlogits need one shape"
    for rows in tw.tiles(logits.shape[0]):
        target = targets[rows, None]
        probability = tw.exp(logits[rows, :] - log_totals[rows, None])
        is_target = tw.arange(logits.shape[1]) == target
        gradient = tw.where(is_target, probability - 1, probability) * dlosses[rows, None]
        dlogits[rows, :] = tw.where(target != ignore_index, gradient, 0)


@tw.kernel
def matmul(a: tw.Tensor, b: tw.Tensor, c: tw.Tensor) -> None:
    """c = a @ b, summed in float32."""
    assert a.shape[1] == b.shape[0], f"cannot multiply {a.shape} by {b.shape}"
    assert c.shape == (a.shape[0], b.shape[1]), f"{a.shape} @ {b.shape} does not give {c.shape}"
    for i, j in tw.tiles(c.shape, (64, 64)):
        acc = tw.zeros((i, j), tw.float32)
        for k in tw.steps(a.shape[1], 128):
            acc += tw.dot(a[i, k], b[k, j])
        c[i, j] = acc


@tw.kernel
def square(keys: tw.Tensor, out: tw.Tensor) -> None:
    """out = keys ** 2, on (tokens, depth, width)."""
    depth, width = tw.at_most(keys.shape[1], 32), tw.static(keys.shape[2])
    for t in tw.tiles(keys.shape[0], 4):
        v = keys[t, :, :].reshape(-1, width).to(tw.float32)
        out[t, :, :] = (v * v).reshape(t.size, depth, width)


@tw.kernel
def attention(
    q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, out: tw.Tensor, precise: tw.Const[bool] = True
) -> None:
    """All four are (heads, tokens, width). The values may have a width of their own."""
    assert q.shape == k.shape, f"q has shape {q.shape}, but k has {k.shape}"
    assert v.shape == out.shape, f"v has shape {v.shape}, but out has {out.shape}"
    assert q.shape[:2] == v.shape[:2], "q and v need the same heads and tokens"
    for head in tw.grid(q.shape[0]):
        for i in tw.tiles(q.shape[1], 64):
            queries, scale = q[head, i, :], 1 / math.sqrt(q.shape[2])
            largest = tw.full((i, 1), -math.inf)
            total = tw.zeros((i, 1))
            weighted = tw.zeros((i, v.shape[2]))
            for j in tw.steps(i.stop, 64):
                scores = tw.dot(queries, k[head, j, :].T) * scale
                scores = tw.where(j.index[None, :] <= i.index[:, None], scores, -math.inf)
                new_largest = tw.maximum(largest, tw.max(scores, axis=-1, keepdims=True))
                weights = tw.exp(scores - new_largest)
                decay = tw.exp(largest - new_largest)
                total = total * decay + tw.sum(weights, axis=-1, keepdims=True)
                weighted = weigh(weighted * decay, weights, v[head, j, :], precise)
                largest = new_largest
            out[head, i, :] = weighted / total
