#pragma once

#include "ir/builder/builder.h"

namespace tilewright::ir {

/// Counts a literal negative position from the end. One that is computed stays as it is.
Node* from_end(Node* position, Node* extent);

/// Where a subscript points, by NumPy's rules, as the operands of a Load or a Store.
class Subscript {
 public:
  Subscript(Node* source, const Indices& written);

  /// Whether it only adds axes of extent 1.
  bool takes_everything() const { return whole_axes_.size() == extents_.size(); }

  bool gathers() const { return !gathered_.empty(); }

  Node access(Op op, Node* mask) const;
  Node* mask(const std::optional<Tile>& where);

  Nodes shape;

 private:
  struct Run {
    int axis;
    int place;
    Node* start;
    int64_t step;
  };

  int rank() const { return static_cast<int>(shape.size()); }

  void add_run(int axis, Node* start, Node* size, int64_t step);
  void add_slice(int axis, const Slice& slice);
  void add_pick(int axis, const Tile& pick);
  void refuse_if_outside(int axis, const Node* position) const;
  void place_gathers();

  Node* source_;
  Nodes extents_;
  Nodes coordinates_;
  std::vector<Run> runs_;
  std::vector<int> gathered_;
  std::vector<int> pick_places_;
  std::vector<int> whole_axes_;
};

}  // namespace tilewright::ir
