#pragma once

// Appends lowered statements to a block. Buffers are row-major.

#include <utility>

#include "ir/arith.h"

namespace tilewright::passes {

/// One element of a tile, as a scalar expression. With no coordinates, it lowers a scalar.
using ElementOf = std::function<ir::Node*(ir::Node* tile, const ir::Nodes& at)>;

template <class T>
std::vector<T> joined(std::vector<T> front, const std::vector<T>& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

class NestBuilder {
 public:
  using Sinks = std::function<std::vector<ir::Node>(const ir::Nodes& at)>;

  /// New statements take their place in the source from `origin`.
  NestBuilder(const ir::Node* origin, ir::Block& block)
      : graph_(*origin->graph), where_(origin->where), block_(&block) {}

  ir::Node* zero() const { return graph_.integer(0); }
  ir::Node* pin(ir::Node node);
  ir::Block within(const std::function<void()>& fill);
  ir::Node* buffer(DType dtype, const ir::Nodes& shape);

  /// The element `at` of each buffer.
  ir::Nodes read(ir::Nodes buffers, const ir::Nodes& at) const;
  std::vector<ir::Node> write(const ir::Nodes& buffers, const ir::Nodes& at,
                              const ir::Nodes& values) const;

  ir::Node* nest(const ir::Nodes& shape, const Sinks& sinks);
  void loop(ir::Node* start, ir::Node* stop, int64_t step,
            const std::function<void(ir::Node*)>& body);
  void only_if(ir::Node* condition, const std::function<void()>& fill);

  int scope() const { return block_->scope; }

 protected:
  ir::Graph& graph_;

 private:
  Location where_;
  ir::Block* block_;
};

}  // namespace tilewright::passes
