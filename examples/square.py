"""Squaring keys: sizes that are static, sizes that are bounded, and reshaping a partial tile.

`keys.float() ** 2` writes a float32 copy and reads it back, which moves 14 bytes an element. The
kernel moves 6.

Sizes are run-time values unless a kernel says otherwise. This one is compiled for each width, and
that one compilation serves any number of tokens and every depth up to 32.
"""

import torch

import tilewright as tw


@tw.kernel
def square(keys: tw.Tensor) -> tw.Tensor:
    """keys ** 2 in float32, on (tokens, depth, width)."""
    depth, width = tw.at_most(keys.shape[1], 32), tw.static(keys.shape[2])
    out = tw.output(keys.shape, tw.float32)
    for t in tw.tiles(keys.shape[0], 4):
        # The last tile may hold fewer than four tokens. Reshaping sees only those that exist.
        v = keys[t, :, :].reshape(-1, width).to(tw.float32)
        out[t, :, :] = (v * v).reshape(t.size, depth, width)
    return out


def main() -> None:
    programs = set()
    for tokens, depth in [(4, 8)] + [(7, depth) for depth in range(1, 33)]:
        keys = torch.randn(tokens, depth, 512).bfloat16()
        assert torch.equal(square(keys), keys.float() ** 2)  # float32 holds these squares exactly
        programs.add(square.source(keys))
    assert len(programs) == 1
    print("square is exact at every depth from 1 to 32, with one program")

    try:
        square(torch.zeros(4, 33, 512).bfloat16())
    except tw.ArgumentError as refusal:
        print(f"depth 33 is refused:\n{refusal}")
    else:
        raise AssertionError("depth 33 was accepted")


if __name__ == "__main__":
    main()
