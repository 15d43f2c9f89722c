#pragma once

// Loops over tokens, and checks that a call's tensors agree about them.

#include <string>

#include "tilewright/tilewright.h"

namespace tilewright::ops::residuals {

/// One position along the leading axes.
class Token {
 public:
  Token(Indices place, int64_t width) : place_(std::move(place)), width_(width) {}

  /// This token's index, followed by `rest`.
  Indices at(const Indices& rest = {}) const;

  /// The index of its vector in a tensor of shape (..., d).
  Indices row() const { return at({Span(0, width_)}); }

 private:
  Indices place_;
  int64_t width_;
};

using TokenBody = std::function<void(const Token&)>;

/// A sequential loop over a run of consecutive tokens: it calls its argument with each.
using TokenRun = std::function<void(const TokenBody&)>;

/// The tokens of a call: all positions along the leading axes of its activations.
class Tokens {
 public:
  /// `model` is any activation, (..., d). The width becomes a constant, so that a GPU can keep a
  /// token's vectors in registers.
  explicit Tokens(const Tensor& model);

  int64_t width() const { return width_; }
  Span columns() const { return {0, width_}; }

  /// Refuses a launch unless the tensor has the axes of the tokens and then `trailing`.
  void expect(const std::string& name, const Tensor& tensor,
              const std::vector<Tile>& trailing) const;

  /// As `expect`, for tensors of shape (..., d). An absent tensor passes.
  void expect_rows(const std::string& name, const std::optional<Tensor>& tensor) const;
  void expect_rows(const std::string& name, const TensorList& list, const Tile& count) const;

  /// As `expect`, for a tensor of shape (d).
  void expect_vector(const std::string& name, const std::optional<Tensor>& tensor) const;

  /// A parallel loop over the tokens.
  void for_each(const TokenBody& body) const;

  /// A parallel loop over runs of tokens, which can add up their parameter gradients locally.
  void for_each_run(const std::function<void(const TokenRun&)>& body) const;

 private:
  /// Parallel loops over all axes of tokens but the last.
  void for_each_outer(const Indices& outer, const TokenBody& body) const;

  std::vector<Tile> shape_;
  int64_t width_;
};

void expect_shape(const std::string& name, const Tensor& tensor, const std::vector<Tile>& shape);

/// Throws unless two optional arguments are both given or both absent, as `a` and `b` say.
void expect_together(const std::string& names, bool a, bool b);

}  // namespace tilewright::ops::residuals
