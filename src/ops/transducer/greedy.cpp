// One step of greedy decoding. Row i of `logits` belongs to sample `samples[i]`, at its frame.
//
//   progress   (2, B) int64  each sample's frame, and how many labels it has emitted there
//   found      (2, B) int64  a sample that emits a label writes it here, with its frame
//   searching  (rows) bool   set if the sample took a blank, and has frames left

#include "ops/transducer/kernels.h"
#include "ops/transducer/lattice.h"

namespace tilewright::ops::transducer {
namespace {

void take_greedy_step(const Tensor& logits, const Tensor& samples, const Tensor& lengths,
                      const MaybeTensor& durations, const MaybeTensor& big_blanks,
                      const Tile& blank, const Tile& max_symbols, const Tensor& progress,
                      const Tensor& found, const Tensor& searching) {
  grid(logits.shape(0), [&](Tile row) {
    const Tile tokens = logits.shape(1) - (durations ? durations->shape(0) : 0);
    const Tile token = argmax(logits(row, Span(0, tokens)));
    const Tile slot = blank - token;
    const Tile is_blank = (slot >= 0) & (slot <= (big_blanks ? big_blanks->shape(0) : 0));
    Tile lasts = 0;
    if (durations) lasts = (*durations)(argmax(logits(row, Span(tokens, logits.shape(1)))));
    if (big_blanks) lasts = load(*big_blanks, {slot - 1}, is_blank & (slot > 0));

    const Tile sample = samples(row);
    const Tile t = progress(0, sample);
    const Tile emitted = progress(1, sample) + 1;
    const Tile must_move = is_blank | (emitted >= max_symbols);
    const Tile left = lengths(sample) - t;
    const Tile advance = minimum(maximum(lasts, where(must_move, 1, 0)), left);
    progress(0, sample) = t + advance;
    progress(1, sample) = where(advance > 0, 0, emitted);
    store(found, {0, sample}, token, !is_blank);
    store(found, {1, sample}, t, !is_blank);
    searching(row) = is_blank & (advance < left);
  });
}

}  // namespace

const Kernel& greedy_step() {
  static const Kernel kernel =
      make_kernel("transducer_greedy_step", take_greedy_step,
                  {"logits", "samples", "lengths", "durations", "big_blanks", "blank",
                   "max_symbols", "progress", "found", "searching"});
  return kernel;
}

}  // namespace tilewright::ops::transducer
