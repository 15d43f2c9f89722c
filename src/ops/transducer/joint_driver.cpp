#include "ops/transducer/joint_driver.h"

namespace tilewright::ops::transducer {

std::vector<Rectangle> rectangular_blocks(const std::vector<int64_t>& logit_lengths,
                                          const std::vector<int64_t>& target_lengths,
                                          int64_t frames, int64_t columns, int64_t rows) {
  std::vector<Rectangle> blocks;
  int64_t row = 0;
  for (int64_t sample = 0; sample < std::ssize(logit_lengths); ++sample) {
    // Bad lengths are refused later, when the first block's logits have shown the classes.
    const int64_t height = std::clamp<int64_t>(logit_lengths[sample], 0, frames);
    const int64_t width = std::clamp<int64_t>(target_lengths[sample], -1, columns - 1) + 1;
    if (width == 0) continue;
    const int64_t step = std::max<int64_t>(rows / width, 1);
    const int64_t t_stop = sample * frames + height;
    const int64_t u_stop = sample * columns + width;
    for (int64_t t = sample * frames; t < t_stop; t += step) {
      for (int64_t u = sample * columns; u < u_stop; u += rows) {
        const std::pair down(t, std::min(t + step, t_stop));
        const std::pair across(u, std::min(u + rows, u_stop));
        blocks.emplace_back(row, down, across);
        row += (down.second - t) * (across.second - u);
      }
    }
  }
  if (blocks.empty()) blocks.emplace_back();
  return blocks;
}

}  // namespace tilewright::ops::transducer
