#pragma once

#include "offload/memory_cap.h"
#include "offload/report.h"

namespace tilewright::offload {

/// Where a step's memory went, and what it cost to keep it under a cap. In bytes and seconds.
struct FitReport {
  /// The figures that follow from the samples are filled in. The caller adds the model's own.
  FitReport(Report activations, const MemoryCap& cap);

  /// `held` is the size of the gradients and optimizer state that the step began with.
  void describe_model(int64_t weight_bytes, int64_t gradient_bytes, int64_t held,
                      std::span<const std::string> modules);

  /// `held` is the state that the step began with. With a `note`, no state can move.
  void describe_optimizer(int64_t state, int64_t moved, int64_t held, std::string note);

  /// Adds the optimizer's step that followed. It used `highest`, and could have done with `needed`.
  void add_optimizer_step(double duration, double predicted, double wait, int64_t highest,
                          int64_t needed);

  int64_t memory = 0, peak = 0;
  int64_t least = 0;  ///< The smallest cap that would hold.
  double seconds = 0;
  std::optional<double> predicted_seconds;

  int64_t weights = 0, gradients = 0;
  int64_t optimizer_state = 0, optimizer_state_moved = 0;
  int64_t other = 0;  ///< What the step began with, besides those.
  int64_t temporary = 0;
  std::string temporary_module;

  Report activations;
  double optimizer_seconds = 0, optimizer_wait = 0;
  std::string optimizer_note;  ///< Why its state cannot move, if that is so.

  std::string summary() const;

  /// For a cap below what is possible: the least that would do, and what takes it.
  std::string explain_shortage() const;

  /// The memory through the step, as a picture.
  std::string svg() const;

 private:
  struct Point {
    double seconds;
    int64_t usage, activations;
    const char* phase;
  };

  std::string temporary_text() const;
  std::string chart() const;

  Site temporary_site_;
  std::vector<Point> curve_;
};

}  // namespace tilewright::offload
