"""Cross-entropy over a large vocabulary: long rows, indices from data, and lanes that are left out.

With 256,000 classes, one token's float32 logits take a megabyte. PyTorch keeps as much again for
the backward pass, and there makes two more tensors of that size. These kernels keep one number a
row, and can write the gradient over the logits.

Nothing here cuts a row into chunks. A tile may have any size: the compiler streams through it.
"""

import torch

import tilewright as tw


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
        # `where=` keeps the ignored rows away from memory. Any other target that is not a class is
        # an error, never a stray read.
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


def main() -> None:
    rows, classes = 13, 256_000
    logits, targets = 4 * torch.randn(rows, classes), torch.randint(classes, (rows,))
    targets[::5] = -100
    exact = logits.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, targets, reduction="none")
    expected.sum().backward()

    losses, log_totals = torch.empty(rows), torch.empty(rows)
    cross_entropy(logits, targets, losses, log_totals)
    cross_entropy_backward(logits, targets, log_totals, torch.ones(rows), logits)
    torch.testing.assert_close((losses, logits), (expected.float(), exact.grad.float()))
    print("cross_entropy and its gradient match PyTorch")


if __name__ == "__main__":
    main()
