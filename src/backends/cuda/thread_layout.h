#pragma once

// Which thread of a block computes which point of a nest.

#include <map>
#include <vector>

#include "ir/graph.h"

namespace tilewright::cuda {

/// Each axis of the nest gets some bits of the thread's number. The last axis gets the lowest, so
/// that neighbouring threads touch neighbouring memory, and no division is needed. Along the last
/// axis a thread takes a *pack* of adjacent points at a time.
struct ThreadLayout {
  struct Axis {
    ir::Node* first;   ///< Where this thread starts.
    ir::Node* stride;  ///< How far all threads get in one step.
    ir::Node* bits;    ///< The bits of the thread's number that `first` depends on.
    int64_t steps;     ///< How many a thread takes, if the layout is fixed.
  };

  ir::Nodes shape;
  std::vector<Axis> axes;
  ir::Node* active;  ///< False for a thread that gets no point of a small shape.
  int pack = 1;

  /// The most points that a thread gets, if the shape has small static bounds, and otherwise 0.
  int64_t points = 0;
  bool is_fixed() const { return points > 0; }
};

/// Nests of one shape share a layout, so that a point stays with its thread from nest to nest.
class ThreadLayouts {
 public:
  ThreadLayouts(const ir::Block& body, ir::Node* thread);

  /// The nest must have at least one axis.
  const ThreadLayout& of(const ir::Node* nest) const;

 private:
  /// The ids of the extents, and then a mask of the axes that one thread must walk in order.
  using Key = std::vector<int>;
  static Key key_of(const ir::Node* nest);

  std::map<Key, ThreadLayout> layouts_;
};

}  // namespace tilewright::cuda
