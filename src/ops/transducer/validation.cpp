// Checks of a transducer's options, lengths and labels.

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

/// A condition that a valid sample meets.
struct SampleRule {
  Tile holds;  ///< Has a row for each sample.
  std::vector<Piece> message;
};

SampleRule boundary_rule(const Tensor& boundary, const Span& samples, const Tile& frames,
                         const Tile& columns) {
  const auto field = [&](int i) { return boundary(samples, i).to(DType::Int64); };
  const Tile u = field(2);
  const Tile t = field(3);
  return {(field(0) == 0) & (field(1) == 0) & (u >= 0) & (u < columns) & (t > 0) & (t <= frames),
          {"sample ", samples.index(), ": boundary is (", field(0), ", ", field(1), ", ", u, ", ",
           t, "), but must be (0, 0, labels, frames), with 0 to ", columns - 1, " labels and 1 to ",
           frames, " frames"}};
}

std::vector<SampleRule> window_rules(const Samples<>& batch, const Tensor& ranges,
                                     const Span& samples) {
  const Tile sample = samples.index()(all, new_axis, new_axis);
  const Tile t = arange(ranges.shape(1))(new_axis, all, new_axis);
  const Tile padding = t >= batch.logit_lengths(samples, new_axis, new_axis).to(DType::Int64);
  const Tile u = ranges(samples, all, all).to(DType::Int64);
  const Tile first = ranges(samples, all, 0, new_axis).to(DType::Int64);
  const Tile next = first + arange(ranges.shape(2));
  return {{padding | ((u >= 0) & (u < batch.columns)),
           {"sample ", sample, ": the window of frame ", t, " holds ", u,
            ", but the lattice has only the columns 0 to ", batch.columns - 1}},
          {padding | (u == next),
           {"sample ", sample, ": the window of frame ", t, " holds ", u, " in place of ", next,
            ", but its columns must be consecutive"}}};
}

/// `joint` says whether the messages name the joint's inputs, or the logits.
std::vector<SampleRule> rules_for(const Samples<>& batch, const Span& samples, bool joint) {
  const auto& [targets, logit_lengths, target_lengths, ranges, boundary, frames, columns, tokens,
               blank, big_blanks] = batch;
  const Tile sample = samples.index()(all, new_axis);
  const Tile position = arange(targets.shape(1))(new_axis, all);
  const Tile t = logit_lengths(samples, new_axis).to(DType::Int64);
  const Tile u = target_lengths(samples, new_axis).to(DType::Int64);
  const Tile label = targets(samples, all).to(DType::Int64);
  const Tile padding = position >= u;
  const auto rule = [&](const Tile& holds, std::vector<Piece> message) {
    message.insert(message.begin(), {"sample ", sample, ": "});
    return SampleRule{holds, message};
  };
  std::vector<SampleRule> rules = {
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
      rule(padding | (label != blank), {"label ", position, " is ", label, ", which is the blank"}),
      rule(padding | (label > blank) | (label < blank - big_blanks),
           {"label ", position, " is ", label, ", which is a big blank"}),
  };
  // This goes first, since the rules for lengths name arguments that its user never passed.
  if (boundary) rules.insert(rules.begin(), boundary_rule(*boundary, samples, frames, columns));
  if (ranges) {
    for (const SampleRule& each : window_rules(batch, *ranges, samples)) rules.push_back(each);
  }
  return rules;
}

void write_sizes_and_labels(const Samples<>& batch, const Tensor& sizes, const Tensor& labels) {
  grid(sizes.shape(0), [&](Tile sample) {
    Tile valid = true;
    for (const SampleRule& rule : rules_for(batch, Span(0, 1) + sample, false))
      valid = valid & min(rule.holds);
    const Tile length = where(valid, batch.target_lengths(sample), 0);
    sizes(sample, 0) = where(valid, batch.logit_lengths(sample), 0);
    sizes(sample, 1) = length;
    const Span u(0, labels.shape(1));
    labels(sample, u) = load(batch.targets, {sample, u}, u.index() < length);
  });
}

void require_valid_samples(const Samples<>& batch, const bool& joint) {
  // The mistake is the caller's, so the error shows no line of this file.
  for (const SampleRule& rule : rules_for(batch, Span(0, batch.targets.shape(0)), joint))
    require(rule.holds, rule.message, Location{});
}

}  // namespace

int64_t checked_blank(const TransducerOptions& options, int64_t classes) {
  check_durations("durations", options.durations, 0);
  check_durations("big_blank_durations", options.big_blank_durations, 2);
  if (options.durations == std::vector<int64_t>{0})
    throw ArgumentError("durations is [0], but no path can end without a positive one");
  if (!options.durations.empty() && !options.big_blank_durations.empty())
    throw ArgumentError("durations (TDT) and big_blank_durations (multi-blank) exclude each other");
  for (const auto& [name, value] :
       {std::pair("sigma", options.sigma), std::pair("delay_penalty", options.delay_penalty)}) {
    if (!std::isfinite(value))
      throw ArgumentError(cat(name, " is ", value, ", but must be finite"));
  }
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

void require_boundary(const Tensor& boundary, const Tile& frames, const Tile& columns) {
  const SampleRule rule = boundary_rule(boundary, Span(0, boundary.shape(0)), frames, columns);
  require(rule.holds, rule.message, Location{});
}

const Kernel& load_samples() {
  static const Kernel kernel =
      make_kernel("transducer_load_samples", write_sizes_and_labels, {"sizes", "labels"});
  return kernel;
}

const Kernel& refuse_bad_samples() {
  // A GPU's error ends with "in an earlier call of" and this name, so the name is for users.
  static const Kernel kernel =
      make_kernel("a transducer loss or alignment", require_valid_samples, {"joint"});
  return kernel;
}

}  // namespace tilewright::ops::transducer
