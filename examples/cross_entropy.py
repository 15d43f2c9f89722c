"""Cross-entropy over a large vocabulary: long rows, indices from data, and lanes that are left out.

With 256,000 classes, one token's float32 logits take a megabyte. PyTorch keeps as much again for
the backward pass, and there makes two more tensors of that size. This kernel keeps nothing, and its
backward makes only the gradient.

Nothing here cuts a row into chunks. A tile may have any size: the compiler streams through it.
"""

import torch

import tilewright as tw


@tw.kernel
def cross_entropy(logits: tw.Tensor, targets: tw.Tensor, ignore_index: int = -100) -> tw.Tensor:
    """Each row's loss, in float32."""
    # A condition on shapes is checked before the launch, and costs nothing while the kernel runs.
    assert targets.shape[0] == logits.shape[0], "each row of logits needs one target"
    losses = tw.output(targets.shape, tw.float32)
    for rows in tw.tiles(logits.shape[0]):
        target = targets[rows]
        counts = target != ignore_index
        # `where=` keeps the ignored rows away from memory. Any other target that is not a class is
        # an error, never a stray read.
        chosen = tw.load(logits, (rows.index, target), where=counts)
        losses[rows] = tw.where(counts, tw.logsumexp(logits[rows, :], axis=-1) - chosen, 0)
    return losses


def main() -> None:
    rows, classes = 13, 256_000
    logits = torch.randn(rows, classes).mul(4).requires_grad_()
    targets = torch.randint(classes, (rows,))
    targets[::5] = -100
    exact = logits.detach().double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, targets, reduction="none")
    expected.sum().backward()

    losses = cross_entropy(logits, targets)
    losses.sum().backward()
    torch.testing.assert_close((losses, logits.grad), (expected.float(), exact.grad.float()))
    print("cross_entropy and its gradient match PyTorch")


if __name__ == "__main__":
    main()
