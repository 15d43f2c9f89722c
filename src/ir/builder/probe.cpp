// Where in its golden array a probed tile belongs.

#include <algorithm>

#include "ir/builder/typing.h"
#include "ir/printer.h"
#include "tilewright/check.h"

namespace tilewright {

using ir::builder, ir::Node, ir::node_of, ir::Nodes, ir::Op;

namespace {

struct GoldenPosition {
  Nodes starts;           ///< Where the tile starts, along each axis of the golden array.
  std::vector<int> axes;  ///< Which of those are the tile's own.

  void add(Node* start, bool spans) {
    if (spans) axes.push_back(static_cast<int>(starts.size()));
    starts.push_back(start);
  }
};

GoldenPosition given_placement(const Node* tile, const Indices& at) {
  GoldenPosition placement;
  Node* zero = builder().graph.integer(0);
  for (const Index& index : at) {
    const auto* slice = std::get_if<Slice>(&index);
    if (const auto* span = std::get_if<Span>(&index)) {
      placement.add(node_of(span->start()), true);
    } else if (slice && slice->step == 1) {
      placement.add(slice->start ? ir::integer_scalar(*slice->start, "the start of a slice") : zero,
                    true);
    } else if (const auto* position = std::get_if<Tile>(&index)) {
      placement.add(ir::integer_scalar(*position, "a position in at="), false);
    } else {
      builder().fail("at= takes spans, integers and slices without a step");
    }
  }
  if (std::ssize(placement.axes) > tile->rank()) {
    builder().fail("at= has ", placement.axes.size(), " spans and slices, but the tile has shape ",
                   ir::describe(tile->shape));
  }
  while (std::ssize(placement.axes) < tile->rank()) placement.add(zero, true);
  return placement;
}

/// Where an axis of this `extent` starts, if it is one that the loop over `index` runs along.
Node* start_along(Node* extent, Node* index) {
  if (ir::is_constant(index->step(), 1)) return nullptr;
  Node* size = ir::tile_extent(index);
  // A buffer's extent is known only at run time, and is taken to follow the loop that fills it.
  if (extent == size || extent->op == Op::Valid) return index;
  const Node* scale = size->op == Op::Size ? ir::slope(extent, size) : nullptr;
  return scale && !ir::is_constant(scale, 0) ? ir::mul(index, ir::slope(extent, size)) : nullptr;
}

/// Whether the loop over `inner` runs through the span that the one over `outer` gives.
bool subdivides(const Node* inner, const Node* outer) {
  return inner->start() == outer && !ir::is_constant(outer->step(), 1) &&
         ir::varies_with(inner->stop(), outer);
}

GoldenPosition inferred_placement(const Node* tile) {
  Nodes indices;
  Nodes origins;  // from which each loop's iterations are counted
  for (const Node* loop : builder().open_loops()) {
    if (loop->op == Op::Loop)
      builder().fail("a probe inside a while loop needs at=, to say where each value belongs");
    for (Node* index : loop->indices()) {
      const auto outer = std::find_if(indices.begin(), indices.end(),
                                      [&](const Node* other) { return subdivides(index, other); });
      if (outer != indices.end()) {
        *outer = index;
      } else {
        indices.push_back(index);
        origins.push_back(index->start());
      }
    }
  }
  GoldenPosition placement;
  Nodes starts(tile->rank());
  for (size_t i = 0; i < indices.size(); ++i) {
    Node* index = indices[i];
    int axis = 0;
    while (axis < tile->rank() && (starts[axis] || !start_along(tile->shape[axis], index))) ++axis;
    if (axis < tile->rank()) {
      starts[axis] = start_along(tile->shape[axis], index);
    } else {
      placement.add(ir::floordiv(ir::sub(index, origins[i]), index->step()), false);
    }
  }
  for (Node* start : starts) placement.add(start ? start : builder().graph.integer(0), true);
  return placement;
}

}  // namespace

Tile probe(const std::string& name, const Tile& value, const std::optional<Indices>& at,
           const Location& where) {
  builder().where = where;
  for (const ir::Parameter& parameter : builder().graph.parameters) {
    if (parameter.name == name)
      builder().fail("'", name, "' is a parameter; give the probe another name");
  }
  Node* tile = node_of(value);
  GoldenPosition placement = at ? given_placement(tile, *at) : inferred_placement(tile);
  placement.starts.insert(placement.starts.begin(), tile);
  builder().pin({.op = Op::Probe,
                 .args = placement.starts,
                 .attributes = ir::attr::Probe{name, placement.axes}});
  return value;
}

}  // namespace tilewright
