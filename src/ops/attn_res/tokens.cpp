#include "tokens.h"

#include "support/text.h"

namespace tilewright::ops::residuals {
namespace {

constexpr int64_t kLongestRun = 16;
constexpr int64_t kRunsWanted = 128;  // runs get longer only while there are this many

int64_t width_of(const Tensor& model) {
  if (model.rank() < 2)
    throw ArgumentError("attention residuals need an axis of tokens, and then one of features");
  return specialize(model.shape(-1));
}

}  // namespace

Indices Token::at(const Indices& rest) const {
  Indices index = place_;
  index.insert(index.end(), rest.begin(), rest.end());
  return index;
}

Tokens::Tokens(const Tensor& model) : shape_(model.shape()), width_(width_of(model)) {
  shape_.pop_back();
}

void Tokens::expect(const std::string& name, const Tensor& tensor,
                    const std::vector<Tile>& trailing) const {
  std::vector<Tile> shape = shape_;
  shape.insert(shape.end(), trailing.begin(), trailing.end());
  expect_shape(name, tensor, shape);
}

void Tokens::expect_rows(const std::string& name, const std::optional<Tensor>& tensor) const {
  if (tensor) expect(name, *tensor, {width_});
}

void Tokens::expect_rows(const std::string& name, const TensorList& list, const Tile& count) const {
  require(list.size() == count, {name + " has ", list.size(), " tensors, but needs ", count});
  range(list.size(), [&](const Tile& i) { expect("a tensor of " + name, list[i], {width_}); });
}

void Tokens::expect_vector(const std::string& name, const std::optional<Tensor>& tensor) const {
  if (tensor) expect_shape(name, *tensor, {width_});
}

void Tokens::for_each(const TokenBody& body) const {
  for_each_outer({}, [&](const Token& outer) {
    grid(shape_.back(), [&](const Tile& i) { body({outer.at({i}), width_}); });
  });
}

void Tokens::for_each_run(const std::function<void(const TokenRun&)>& body) const {
  Tile count = 1;
  for (const Tile& extent : shape_) count = count * extent;
  const Tile length = clamp(floor_divide(count, kRunsWanted), 1, kLongestRun);
  for_each_outer({}, [&](const Token& outer) {
    tiles({shape_.back(), length}, [&](const Span& run) {
      body([&](const TokenBody& visit) {
        range(run.start(), run.stop(), 1, [&](const Tile& i) { visit({outer.at({i}), width_}); });
      });
    });
  });
}

void Tokens::for_each_outer(const Indices& outer, const TokenBody& body) const {
  const Token partial(outer, width_);
  if (outer.size() + 1 == shape_.size()) return body(partial);
  grid(shape_[outer.size()], [&](const Tile& i) { for_each_outer(partial.at({i}), body); });
}

void expect_shape(const std::string& name, const Tensor& tensor, const std::vector<Tile>& shape) {
  if (tensor.rank() != std::ssize(shape))
    throw ArgumentError(cat(name, " has ", tensor.rank(), " axes, but needs ", shape.size()));
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    require(tensor.shape(axis) == shape[axis], {cat("axis ", axis, " of ", name, " has length "),
                                                tensor.shape(axis), ", but needs ", shape[axis]});
  }
}

void expect_together(const std::string& names, bool a, bool b) {
  if (a != b) throw ArgumentError(names + " must both be given, or neither");
}

}  // namespace tilewright::ops::residuals
