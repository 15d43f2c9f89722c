#pragma once

#include <optional>
#include <string>

#include "backends/cpu/writer.h"

namespace tilewright::cpu {

/// The most floats that are added one after another before their sum moves to float64. That keeps a
/// float32 sum of like terms within 1e-5.
inline constexpr int kTermsPerBlock = 256;

/// A float sum down columns: a reduced axis lies outside a kept one, so the terms are added in
/// memory. If there are more than kTermsPerBlock terms, each block's sums move to float64 totals.
class ColumnSum {
 public:
  /// Nothing unless `sink` is such a sum, and might be that long.
  static std::optional<ColumnSum> of(const ir::Node* sink, const ir::Node* nest);

  void write_before_nest(Writer& out);

  /// At the end of each iteration of the loop along an axis.
  void write_after_step(Writer& out, int axis) const;

  void write_after_nest(Writer& out) const;

 private:
  const ir::Node* fold_ = nullptr;
  int axis_ = 0;               ///< The innermost reduced axis. Each step adds a term to one row.
  ir::Node* terms_ = nullptr;  ///< How many terms each sum gets.
  ir::Node* term_ = nullptr;   ///< The number of the current term.
  ir::Node* row_start_ = nullptr;
  ir::Node* row_length_ = nullptr;
  std::string totals_;  ///< The name of the buffer, which is null in a short launch.
};

}  // namespace tilewright::cpu
