#pragma once

// Which thread of a block computes which point of a nest.

#include <map>
#include <vector>

#include "ir/graph.h"

namespace tilewright::cuda {

/// The bits of a thread's number are dealt out to the axes, the lowest to the last axis, so that
/// neighbouring threads touch neighbouring memory and nothing is divided. Along the last axis a
/// thread takes a pack of points at a time.
struct Spread {
  struct Axis {
    ir::Node* first;   ///< Where this thread starts.
    ir::Node* stride;  ///< How far all threads get in one step.
    ir::Node* bits;    ///< Those of a thread's number that `first` depends on.
    int64_t steps;     ///< If the spread is fixed.
  };

  ir::Nodes shape;
  std::vector<Axis> axes;
  ir::Node* busy;  ///< False on the threads that a small shape leaves over.
  int pack = 1;

  /// The most points that a thread gets, if the shape has small static bounds, and otherwise 0.
  int64_t points = 0;
  bool is_fixed() const { return points > 0; }
};

/// Nests of one shape share a spread, so that a point stays with its thread from one to the next.
class Spreads {
 public:
  Spreads(const ir::Block& body, ir::Node* thread);

  /// Of a nest that has axes.
  const Spread& of(const ir::Node* nest) const;

 private:
  /// The extents, and last the axes that one thread must walk in order.
  using Key = std::vector<int>;
  static Key key_of(const ir::Node* nest);

  std::map<Key, Spread> spreads_;
};

}  // namespace tilewright::cuda
