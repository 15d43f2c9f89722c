// Chooses the windows of pruned RNN-T from the posteriors of the simple loss.

#include <algorithm>

#include "ops/transducer/lattice.h"
#include "ops/transducer/pruned_kernels.h"

namespace tilewright::ops::transducer {
namespace {

constexpr int kFramesPerTile = 64;

/// Writes the start of each frame's best window: the one whose blanks are likeliest, less the
/// paths that enter it from below.
void write_best_starts(const Tensor& px, const Tensor& py, const Tensor& ranges) {
  grid(ranges.shape(0), [&](Tile sample) {
    tiles({ranges.shape(1), kFramesPerTile}, [&](Span t) {
      const DType real = arithmetic_type(py.dtype());
      Variable best(full({t}, kImpossible, real));
      Variable start(zeros({t}, DType::Int64));
      range(py.shape(1) - ranges.shape(2) + 1, [&](Tile u) {
        const Tile inside = sum(py(sample, Span(0, ranges.shape(2)) + u, t), 0);
        const Tile worth = inside - load(px, {sample, u - 1, t}, u > 0).to(real);
        const Tile better = worth > best.get();
        start = where(better, u, start.get());
        best = where(better, worth, best.get());
      });
      ranges(sample, t, 0) = start.get();
    });
  });
}

Tile least_from_here_on(const Tile& x) {
  return scan([](Tile a, Tile b) { return minimum(a, b); }, x, 0, true);
}

/// Moves the windows so that they never go back, each overlaps the next, and they hold both ends.
void connect_windows(const Tensor& boundary, const Tensor& ranges) {
  grid(ranges.shape(0), [&](Tile sample) {
    const Tile size = ranges.shape(2);
    const Tile t = arange(ranges.shape(1));
    const Tile last = maximum(boundary(sample, 2).to(DType::Int64) - size + 1, 0);
    const Tile is_before_end = t + 1 < boundary(sample, 3).to(DType::Int64);
    const Tile rising = least_from_here_on(where(is_before_end, ranges(sample, all, 0), last));
    const Tile steepest = (size - 1) * t;
    const Tile start = steepest - maximum(least_from_here_on(steepest - rising), 0);
    ranges(sample, all, all) = column(start) + arange(size);
  });
}

}  // namespace

int64_t window_size(int64_t asked, const std::vector<int64_t>& frames,
                    const std::vector<int64_t>& labels, int64_t columns) {
  int64_t size = std::max<int64_t>(asked, 2);
  for (size_t i = 0; i < frames.size(); ++i) {
    // A frame emits at most size - 1 labels. Bad lengths are refused later.
    if (frames[i] > 0 && labels[i] > 0 && labels[i] < columns)
      size = std::max(size, (labels[i] - 1) / frames[i] + 2);
  }
  return std::min(size, columns);
}

const Kernel& choose_windows() {
  static const Kernel kernel("get_rnnt_prune_ranges", {"px", "py", "boundary", "ranges"},
                             [](Tensor px, Tensor py, Tensor boundary, Tensor ranges) {
                               write_best_starts(px, py, ranges);
                               connect_windows(boundary, ranges);
                               require_boundary(boundary, py.shape(2), py.shape(1));
                             });
  return kernel;
}

const Kernel& index_windows() {
  static const Kernel kernel("do_rnnt_pruning", {"ranges", "columns", "rows"},
                             [](Tensor ranges, Tile columns, Tensor rows) {
                               // A GPU reports an error later, so even bad windows must give rows
                               // that are safe to read.
                               grid(ranges.shape(0), [&](Tile sample) {
                                 const Tile u = ranges(sample, all, all).to(DType::Int64);
                                 rows(sample, all, all) =
                                     sample * columns + clamp(u, 0, columns - 1);
                               });
                               const Tile sample = arange(ranges.shape(0))(all, new_axis, new_axis);
                               const Tile t = arange(ranges.shape(1))(all, new_axis);
                               const Tile u = ranges(all, all, all).to(DType::Int64);
                               require((u >= 0) & (u < columns),
                                       {"sample ", sample, ": the window of frame ", t, " holds ",
                                        u, ", but lm has only the rows 0 to ", columns - 1},
                                       Location{});
                             });
  return kernel;
}

}  // namespace tilewright::ops::transducer
