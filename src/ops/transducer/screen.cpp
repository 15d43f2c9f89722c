// What makes options, lengths and labels valid.

#include <algorithm>
#include <cmath>

#include "ops/transducer/kernels.h"
#include "ops/transducer/lattice.h"
#include "support/text.h"

namespace tilewright::ops::transducer {
namespace {

void check_durations(const char* name, const std::vector<int64_t>& durations, int64_t least) {
  for (const int64_t frames : durations) {
    const std::string given = cat(name, " is [", join(durations, ", ", cat<int64_t>), "], but ");
    if (frames < least) throw ArgumentError(cat(given, "each must be at least ", least));
    if (std::count(durations.begin(), durations.end(), frames) > 1)
      throw ArgumentError(cat(given, "must not hold ", frames, " twice"));
  }
}

struct Rule {
  Tile holds;  ///< With a row for each sample.
  std::vector<Piece> complaint;
};

/// A batch's lengths and labels, and the shape that they must fit.
struct Inputs {
  Tensor targets;
  Tensor logit_lengths;
  Tensor target_lengths;
  Tile frames;
  Tile columns;
  Tile tokens;
  Tile blank;
  Tile big_blanks;

  /// `joint` says which tensors a complaint is to name.
  std::vector<Rule> rules(const Span& samples, bool joint) const {
    const Tile sample = samples.index()(all, new_axis);
    const Tile position = arange(targets.shape(1))(new_axis, all);
    const Tile t = logit_lengths(samples, new_axis).to(DType::Int64);
    const Tile u = target_lengths(samples, new_axis).to(DType::Int64);
    const Tile label = targets(samples, all).to(DType::Int64);
    const Tile padding = position >= u;
    const auto rule = [&](const Tile& holds, std::vector<Piece> complaint) {
      complaint.insert(complaint.begin(), {"sample ", sample, ": "});
      return Rule{holds, complaint};
    };
    return {
        rule(t > 0, {"logit_lengths is ", t, ", but a sample needs at least 1 frame"}),
        rule(t <= frames, {"logit_lengths is ", t, ", but ", joint ? "encoder" : "logits",
                           " has only ", frames, " frames"}),
        rule(u >= 0, {"target_lengths is ", u, ", but must not be negative"}),
        rule(u <= targets.shape(1), {"target_lengths is ", u, ", but targets has only ",
                                     targets.shape(1), " labels a sample"}),
        rule(u < columns, {"target_lengths is ", u, ", so the ",
                           joint ? "second axis of predictor" : "third axis of logits",
                           " must be at least U + 1 = ", u + 1, ", but it is ", columns}),
        rule(padding | ((label >= 0) & (label < tokens)),
             {"label ", position, " is ", label, ", which is outside the ", tokens, " classes"}),
        rule(padding | (label != blank),
             {"label ", position, " is ", label, ", which is the blank"}),
        rule(padding | (label > blank) | (label < blank - big_blanks),
             {"label ", position, " is ", label, ", which is a big blank"}),
    };
  }
};

}  // namespace

int64_t checked_blank(const TransducerOptions& options, int64_t classes) {
  check_durations("durations", options.durations, 0);
  check_durations("big_blank_durations", options.big_blank_durations, 2);
  if (options.durations == std::vector<int64_t>{0})
    throw ArgumentError("durations is [0], but no path can end without a positive one");
  if (!options.durations.empty() && !options.big_blank_durations.empty())
    throw ArgumentError("durations (TDT) and big_blank_durations (multi-blank) exclude each other");
  if (!std::isfinite(options.sigma))
    throw ArgumentError(cat("sigma is ", options.sigma, ", but must be finite"));
  if (!std::isfinite(options.fastemit_lambda) || options.fastemit_lambda < 0) {
    throw ArgumentError(cat("fastemit_lambda is ", options.fastemit_lambda,
                            ", but must be finite and not negative"));
  }
  if (std::isnan(options.clamp)) throw ArgumentError("clamp is NaN; -1 turns clamping off");

  const int64_t tokens = classes - std::ssize(options.durations);
  if (tokens < 1 || classes > INT32_MAX) {
    throw ArgumentError(cat("there are ", classes, " classes, but the blank and ",
                            options.durations.size(), " durations need from ",
                            options.durations.size() + 1, " to 2**31 - 1"));
  }
  if (options.blank < -tokens || options.blank >= tokens)
    throw ArgumentError(
        cat("blank is ", options.blank, ", which is outside the ", tokens, " classes"));
  const int64_t blank = options.blank < 0 ? options.blank + tokens : options.blank;
  if (blank < std::ssize(options.big_blank_durations)) {
    throw ArgumentError(cat("blank is ", blank, ", but the ", options.big_blank_durations.size(),
                            " big blanks need the classes just below it"));
  }
  return blank;
}

const Kernel& screen() {
  static const Kernel kernel(
      "transducer_screen",
      {"targets", "logit_lengths", "target_lengths", "frames", "columns", "tokens", "blank",
       "big_blanks", "sizes", "labels"},
      [](Tensor targets, Tensor logit_lengths, Tensor target_lengths, Tile frames, Tile columns,
         Tile tokens, Tile blank, Tile big_blanks, Tensor sizes, Tensor labels) {
        const Inputs inputs = {targets, logit_lengths, target_lengths, frames,
                               columns, tokens,        blank,          big_blanks};
        grid(sizes.shape(0), [&](Tile sample) {
          Tile good = true;
          for (const Rule& rule : inputs.rules(Span(0, 1) + sample, false))
            good = good & min(rule.holds);
          const Tile length = where(good, target_lengths(sample), 0);
          sizes(sample, 0) = where(good, logit_lengths(sample), 0);
          sizes(sample, 1) = length;
          const Span u(0, labels.shape(1));
          labels(sample, u) = load(targets, {sample, u}, u.index() < length);
        });
      });
  return kernel;
}

const Kernel& refuse_bad_samples() {
  static const Kernel kernel(
      "transducer_refuse_bad_samples",
      {"targets", "logit_lengths", "target_lengths", "frames", "columns", "tokens", "blank",
       "big_blanks", "joint"},
      [](Tensor targets, Tensor logit_lengths, Tensor target_lengths, Tile frames, Tile columns,
         Tile tokens, Tile blank, Tile big_blanks, bool joint) {
        const Inputs inputs = {targets, logit_lengths, target_lengths, frames,
                               columns, tokens,        blank,          big_blanks};
        // The mistake is the caller's, so no line of this file is shown.
        for (const Rule& rule : inputs.rules(Span(0, targets.shape(0)), joint))
          require(rule.holds, rule.complaint, Location{});
      });
  return kernel;
}

}  // namespace tilewright::ops::transducer
