"""Costs and bubble rates from "Zero Bubble Pipeline Parallelism" (Qi et al., arXiv 2401.10241).

They are from the authors' evaluation script. A rate is the idle share of the longest span.
"""

from typing import NamedTuple

from tilewright import pipeline

LENGTH = 1024  # tokens in a sequence


class Row(NamedTuple):
    width: int
    heads: int
    chunks: int  # the times are for one chunk, in milliseconds
    ranks: int
    microbatches: int
    forward: float
    backward_input: float
    backward_weight: float
    transfer: float
    one_f_one_b: float
    zb_h1: float
    zb_h2: float
    searched: float  # ZB-2p for one chunk, and ZB-V for two

    def costs(self):
        times = (self.forward, self.backward_input, self.backward_weight)
        held = 32 * self.width / (34 * self.width + 5 * self.heads * LENGTH)
        return pipeline.Costs(*(self.chunks * time for time in times), self.transfer, held)

    def searches(self):
        """The name, the memory cap and the rate of each schedule that the authors searched for."""
        if self.chunks == 2:
            return [("ZB-V", self.ranks, self.searched)]
        return [("ZB-1p", self.ranks, self.zb_h1), ("ZB-2p", 2 * self.ranks, self.searched)]

    def __str__(self):
        return f"{self.width}-{self.chunks}-{self.ranks}x{self.microbatches}"


ROWS = [
    Row(2304, 24, 1, 8, 24, 18.522, 18.086, 9.337, 0.601, 0.2431, 0.1585, 0.1083, 0.0433),
    Row(2304, 24, 1, 8, 64, 18.546, 18.097, 9.321, 0.762, 0.1240, 0.0674, 0.0444, 0.0026),
    Row(4096, 32, 1, 8, 24, 29.718, 29.444, 19.927, 0.527, 0.2347, 0.1323, 0.0698, 0.0029),
    Row(4096, 32, 1, 8, 64, 29.935, 29.621, 19.388, 0.535, 0.1091, 0.0554, 0.0294, 0.0010),
    Row(5120, 40, 1, 16, 48, 11.347, 11.248, 8.132, 0.377, 0.2552, 0.1397, 0.0672, 0.0066),
    Row(5120, 40, 1, 16, 128, 11.325, 11.308, 8.109, 0.378, 0.1251, 0.0576, 0.0266, 0.0028),
    Row(6144, 48, 1, 32, 96, 10.419, 10.207, 7.715, 0.408, 0.2646, 0.1421, 0.0641, 0.0038),
    Row(6144, 48, 1, 32, 256, 10.402, 10.248, 7.698, 0.460, 0.1352, 0.0594, 0.0257, 0.0018),
    Row(4096, 32, 2, 16, 48, 14.407, 14.380, 9.676, 1.610, 0.2668, 0.1536, 0.0823, 0.0697),
    Row(4096, 32, 2, 16, 128, 14.316, 14.306, 9.639, 1.619, 0.1390, 0.0637, 0.0325, 0.0274),
    Row(5120, 40, 2, 24, 72, 6.763, 6.969, 5.251, 0.755, 0.2699, 0.1439, 0.0628, 0.0638),
    Row(5120, 40, 2, 24, 192, 6.785, 6.990, 5.260, 0.770, 0.1403, 0.0595, 0.0247, 0.0250),
    Row(6144, 48, 2, 32, 96, 9.458, 9.748, 7.288, 0.879, 0.2676, 0.1429, 0.0629, 0.0593),
    Row(6144, 48, 2, 32, 256, 9.447, 9.644, 7.193, 0.887, 0.1362, 0.0593, 0.0251, 0.0236),
]
