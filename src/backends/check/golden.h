#pragma once

#include <functional>
#include <map>

#include "backends/check/region.h"

namespace tilewright::check {

/// Compares outputs and probed tiles with the values that the caller expects.
class Golden {
 public:
  /// Refuses names and shapes that match nothing, before the kernel runs.
  Golden(const ir::Graph& graph, std::span<const Argument> arguments,
         const std::vector<bool>& written, const CheckOptions& options);

  /// `inputs` are the tile and where it starts.
  void compare_probe(const ir::Node* probe, Inputs inputs);

  void compare_output(const std::string& parameter, size_t member, const Region& output,
                      const std::function<const ir::Node*(int64_t)>& writer_of);

  /// Throws a CheckError that lists the mismatches, earliest first.
  void finish() const;

 private:
  struct Comparison {
    std::string name;
    double rtol = 0;
    double atol = 0;
    int64_t compared = 0;
    int64_t wrong = 0;
    int64_t order = 0;

    double worst_excess = -1;
    std::string worst = {};
    const ir::Node* site = nullptr;
  };

  Comparison& comparison_for(const std::string& name, DType dtype);

  /// Returns whether this is the worst mismatch so far.
  bool compare(Comparison& comparison, Scalar got, DType dtype, const TensorView& golden,
               const Extents& index);

  const CheckOptions& options_;
  std::map<std::string, Comparison> comparisons_;
  std::vector<std::string> probes_;
  int64_t mismatched_ = 0;
};

}  // namespace tilewright::check
