// Where in its golden array a probed tile belongs.

#include <algorithm>

#include "ir/builder/typing.h"
#include "ir/printer.h"
#include "tilewright/check.h"

namespace tilewright {

using ir::builder;
using ir::Node;
using ir::node_of;
using ir::Nodes;
using ir::Op;

namespace {

/// For each axis of the golden array, where the tile starts; and for each of the tile's, which it
/// is.
struct Placement {
  Nodes starts;
  std::vector<int> axes;

  void add(Node* start, bool spans) {
    if (spans) axes.push_back(static_cast<int>(starts.size()));
    starts.push_back(start);
  }
};

Placement given_placement(const Node* tile, const Indices& at) {
  Placement placement;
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
  // The extent of a buffer is known only at run time, and is taken to follow the loop that fills
  // it.
  if (extent == size || extent->op == Op::Valid) return index;
  const Node* scale = size->op == Op::Size ? ir::slope(extent, size) : nullptr;
  return scale && !ir::is_constant(scale, 0) ? ir::mul(index, ir::slope(extent, size)) : nullptr;
}

Placement inferred_placement(const Node* tile) {
  Nodes indices;
  for (const Node* loop : builder().open_loops()) {
    if (loop->op == Op::Loop)
      builder().fail("a probe inside a while loop needs at=, to say where each value belongs");
    for (Node* index : loop->indices()) {
      // A loop over another's span takes its place.
      std::erase(indices, index->start());
      indices.push_back(index);
    }
  }
  Placement placement;
  Nodes starts(tile->rank());
  for (Node* index : indices) {
    int axis = 0;
    while (axis < tile->rank() && (starts[axis] || !start_along(tile->shape[axis], index))) ++axis;
    if (axis < tile->rank()) {
      starts[axis] = start_along(tile->shape[axis], index);
    } else {
      placement.add(ir::floordiv(ir::sub(index, index->start()), index->step()), false);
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
  Placement placement = at ? given_placement(tile, *at) : inferred_placement(tile);
  placement.starts.insert(placement.starts.begin(), tile);
  builder().pin(
      {.op = Op::Probe, .args = placement.starts, .axes = placement.axes, .text = {name}});
  return value;
}

}  // namespace tilewright
