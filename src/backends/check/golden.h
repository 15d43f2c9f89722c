#pragma once

#include <functional>
#include <map>

#include "backends/check/interpreter.h"
#include "backends/check/region.h"

namespace tilewright::check {

/// Compares outputs and probed tiles with the values that the caller expects.
class Golden {
 public:
  /// Refuses names and shapes that match nothing, before the kernel runs.
  explicit Golden(const Job& job);

  /// `inputs` are the tile and where it starts.
  void compare_probe(const ir::Node* probe, Inputs inputs);

  void compare_output(const std::string& parameter, size_t member, const Region& output,
                      const std::function<const ir::Node*(int64_t)>& writer_of);

  /// Throws a CheckError that lists the mismatches, earliest first.
  void finish() const;

 private:
  struct Comparison {
    double rtol = 0;
    double atol = 0;
    int64_t compared = 0;
    int64_t wrong = 0;
    int64_t order = 0;  ///< How many comparisons failed before this one did.

    double worst_excess = -1;  ///< The largest error beyond the tolerance.
    std::string worst = {};    ///< The index and the values of that element.
    const ir::Node* site = nullptr;
  };

  /// Compares the part of `golden` that has the shape `sizes` and begins at `starts`. Each element
  /// is `got(number, index)`, where `number` counts in row-major order within the part, and `index`
  /// is its place in `golden`. `site_of(number)` is the statement that made it.
  void compare(const std::string& name, DType dtype, const TensorView& golden,
               const Extents& starts, const Extents& sizes, const auto& got, const auto& site_of);

  const CheckOptions& options_;
  std::map<std::string, Comparison> comparisons_;
  std::vector<std::string> probes_;
  int64_t mismatched_ = 0;
};

}  // namespace tilewright::check
