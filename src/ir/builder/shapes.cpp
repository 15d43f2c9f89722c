// Making tiles and spans, and moving the elements of a tile about.

#include <algorithm>
#include <numeric>

#include "ir/builder/typing.h"
#include "ir/printer.h"

namespace tilewright {

using ir::builder, ir::Node, ir::node_of, ir::Nodes, ir::Op;

namespace {

// A product that shares its operands has exponentially many factors, hence the depth.
void append_factors(Node* node, Nodes& factors, int depth = kMaxRank + 2) {
  if (node->floats && node->op == Op::Mul && depth > 0) {
    for (Node* factor : node->args) append_factors(factor, factors, depth - 1);
  } else {
    factors.push_back(builder().resolve(node));
  }
}

/// The products of two lists of extents, without the factors that they share. What is left of a
/// tile's shape is then often known before the launch.
std::pair<Node*, Node*> cancelled_products(const Nodes& first, const Nodes& second) {
  Nodes left;
  Nodes right;
  for (Node* extent : first) append_factors(extent, left);
  for (Node* extent : second) append_factors(extent, right);
  std::erase_if(left, [&](Node* factor) {
    const auto twin = std::find(right.begin(), right.end(), factor);
    if (twin == right.end() || ir::is_constant(factor, 0)) return false;
    right.erase(twin);
    return true;
  });
  return {ir::product(builder().graph, left), ir::product(builder().graph, right)};
}

Node* as_tile(const Tile& x) { return ir::convert(node_of(x), ir::settled(ir::type_of(x))); }

}  // namespace

int Tile::rank() const { return node_->rank(); }
std::vector<Tile> Tile::shape() const { return ir::sizes_of(node_of(*this)); }
Tile Tile::shape(int axis) const { return shape()[ir::checked_axis(axis, rank())]; }

Tile Tile::reshape(const Shape& shape) const {
  Node* x = as_tile(*this);
  std::optional<size_t> inferred;
  Shape given;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!ir::is_constant(node_of(shape[axis]), -1)) {
      given.push_back(shape[axis]);
    } else if (std::exchange(inferred, axis)) {
      builder().fail("reshape can infer only one extent, but -1 is given twice");
    }
  }
  Nodes sizes = ir::extents_of(given);
  auto [have, want] = cancelled_products(x->shape, sizes);
  if (inferred) {
    Node* rest = ir::max(ir::floordiv(have, want), int64_t{0});
    sizes.insert(sizes.begin() + *inferred, rest);
    want = ir::mul(want, rest);
  }
  ir::equate(have, want,
             cat("cannot reshape ", ir::describe(x->shape), " to ", ir::describe(sizes)));
  return ir::strong(ir::reshaped(x, sizes));
}

Tile Tile::permute(const std::vector<int>& axes) const {
  Node* x = as_tile(*this);
  std::vector<int> order;
  Nodes sizes;
  for (const int axis : axes) {
    order.push_back(ir::checked_axis(axis, rank()));
    sizes.push_back(x->shape[order.back()]);
  }
  std::vector<int> natural(rank());
  std::iota(natural.begin(), natural.end(), 0);
  if (!std::is_permutation(order.begin(), order.end(), natural.begin(), natural.end())) {
    builder().fail("permute needs each of the ", rank(), " axes once, not ", tuple_text(axes));
  }
  if (order == natural) return *this;
  return ir::strong(builder().pin({.op = Op::Permute,
                                   .dtype = x->dtype,
                                   .args = {x},
                                   .shape = sizes,
                                   .attributes = ir::attr::Permutation{order}}));
}

Tile Tile::T() const {
  std::vector<int> axes(rank());
  std::iota(axes.rbegin(), axes.rend(), 0);
  return permute(axes);
}

Span::Span(const Tile& start, const Tile& stop)
    : start_(ir::weak(ir::integer_scalar(start, "the start of a span"))),
      size_(ir::weak(ir::range_length(node_of(start_), ir::integer_scalar(stop, "a length"), 1))) {}

Tile Span::stop() const { return start_ + size_; }
Tile Span::index() const { return ir::strong(ir::ramp(node_of(start_), node_of(size_), 1, 0, 1)); }

Span Span::operator+(const Tile& offset) const {
  return {Sized{}, start_ + ir::weak(ir::integer_scalar(offset, "the shift of a span")), size_};
}

Span Span::operator-(const Tile& offset) const {
  return *this + -ir::weak(ir::integer_scalar(offset, "the shift of a span"));
}

Tile zeros(const Shape& shape, DType dtype) { return full(shape, 0, dtype); }

Tile full(const Shape& shape, const Tile& value, std::optional<DType> dtype) {
  Nodes sizes = ir::extents_of(shape);
  Node* x = ir::fit(dtype ? node_of(value.to(*dtype)) : as_tile(value), sizes, "a value");
  if (x->shape == sizes) return ir::strong(x);
  return ir::strong(
      builder().pin({.op = Op::Broadcast, .dtype = x->dtype, .args = {x}, .shape = sizes}));
}

Tile arange(const Tile& stop) { return arange(0, stop); }

Tile arange(const Tile& start, const Tile& stop, int64_t step) {
  Node* first = ir::integer_scalar(start, "the start of arange");
  Node* size = ir::range_length(first, ir::integer_scalar(stop, "the end of arange"), step);
  return ir::strong(ir::ramp(first, size, step, 0, 1));
}

Tile concat(const std::vector<Tile>& tiles, int axis) {
  if (tiles.empty()) builder().fail("concat needs at least one tile");
  axis = ir::checked_axis(axis, tiles[0].rank());
  Nodes sizes = node_of(tiles[0])->shape;
  sizes[axis] = builder().graph.integer(0);
  DType dtype = tiles[0].dtype();
  for (const Tile& tile : tiles) {
    const Nodes& own = node_of(tile)->shape;
    const std::string problem = cat("cannot concat ", ir::describe(node_of(tiles[0])->shape),
                                    " and ", ir::describe(own), " along axis ", axis);
    if (own.size() != sizes.size()) builder().fail(problem, ": their numbers of axes differ");
    for (int other = 0; other < tile.rank(); ++other) {
      sizes[other] = other == axis ? ir::add(sizes[other], own[other])
                                   : ir::equate(sizes[other], own[other], problem);
    }
    if (tile.dtype() != dtype) dtype = ir::promote({dtype, false}, ir::type_of(tile)).dtype;
  }
  const auto joined =
      ir::Access::wrap<Tensor>(builder().pin({.op = Op::Buffer, .dtype = dtype, .shape = sizes}));
  Tile position = 0;
  for (const Tile& tile : tiles) {
    Indices index(axis, all);
    index.emplace_back(ir::Access::span(position, tile.shape(axis)));
    store(joined, index, tile);
    position = position + tile.shape(axis);
  }
  return load(joined, {});
}

Tile stack(const std::vector<Tile>& tiles, int axis) {
  if (tiles.empty()) builder().fail("stack needs at least one tile");
  const Nodes& first = node_of(tiles[0])->shape;
  axis = ir::checked_axis(axis, tiles[0].rank() + 1);
  ir::Type type = ir::type_of(tiles[0]);
  for (const Tile& tile : tiles) {
    const Nodes& own = node_of(tile)->shape;
    const std::string problem = cat("stack needs tiles of one shape, not ", ir::describe(first),
                                    " and ", ir::describe(own));
    if (own.size() != first.size()) builder().fail(problem, "; stretch one with tw.full");
    for (size_t i = 0; i < own.size(); ++i) ir::equate(first[i], own[i], problem);
    if (ir::type_of(tile) != type) type = ir::promote(type, ir::type_of(tile));
  }
  Indices index(axis, all);
  index.emplace_back(new_axis);
  std::vector<Tile> layers;
  for (const Tile& tile : tiles) {
    ir::require_fits(tile, type.dtype);
    layers.push_back(tile.to(ir::settled(type)).at(index));
  }
  return concat(layers, axis);
}

}  // namespace tilewright
