#pragma once

#include <functional>
#include <optional>
#include <string>

#include "backends/cpu/vector_body.h"

namespace tilewright::cpu {

/// The reads of a nest that are contiguous along an outer axis. The loop along that axis takes a
/// vector's worth of positions at a time, and the innermost loop transposes squares of those reads.
class TransposedReads {
 public:
  /// Nothing if there are none, or if the order of the nest's points matters.
  static std::optional<TransposedReads> of(const ir::Node* nest);

  int axis() const { return axis_; }

  /// Says that the present squares start at `position` along that axis.
  void start_at(Writer& out, const std::string& position) const;

  /// Loads the squares, of `count` lanes, and has `body` write the loop's body for each of their
  /// rows.
  void for_each_row(Writer& out, int lanes, const std::string& count,
                    const std::function<void(const VectorBody::Names&)>& body) const;

 private:
  ir::Node* start() const { return ir::nest_axis(*nest_->graph, nest_->rank()); }

  const ir::Node* nest_ = nullptr;
  int axis_ = -1;
  ir::Nodes reads_;
};

}  // namespace tilewright::cpu
