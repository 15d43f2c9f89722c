// A scan computes y[t] = f(y[t - 1], x[t]). The whole gradient of y[t] is its own plus that of
// y[t + 1] times the Jacobian of f, which is a linear recurrence, and so a scan the other way.

#include <algorithm>

#include "autodiff/rules.h"
#include "ir/builder/typing.h"
#include "ir/scan.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;

/// Null stands for zero.
using Matrix = std::vector<Nodes>;

/// The elements of a tile that are `offset` places further along an axis.
class Neighbours {
 public:
  Neighbours(const Nodes& shape, int axis, int offset)
      : shape_(shape),
        axis_(axis),
        positions_(ramp(builder().graph.integer(offset), shape[axis], 1, axis,
                        static_cast<int>(shape.size()))),
        exists(node_of(offset < 0 ? strong(positions_) >= 0
                                  : strong(positions_) < weak(shape[axis]))) {}

  /// Zero at the end that has none.
  Node* of(Node* tile) const {
    Node load = whole_access(Op::Load, tile, shape_, {});
    load.set(Role::Mask, exists);
    load.args.end()[axis_ - tile->rank()] = positions_;
    return builder().pin(std::move(load));
  }

 private:
  Nodes shape_;
  int axis_;
  Node* positions_;

 public:
  Node* const exists;
};

/// Gives the entries that powers of the matrix have a tile of zeros, so that products keep its
/// form.
void close_under_products(Matrix& matrix, Node* zeros) {
  for (size_t k = 0; k < matrix.size(); ++k) {
    for (Nodes& row : matrix) {
      for (size_t j = 0; j < matrix.size(); ++j) {
        if (row[k] && matrix[k][j] && !row[j]) row[j] = zeros;
      }
    }
  }
}

/// Solves `v[t] = offsets[t] + matrix[t] v[t - 1]`, by composing those affine maps.
Nodes solve_recurrence(Matrix matrix, Nodes offsets, Node* zeros, int axis, bool reverse) {
  const size_t count = offsets.size();
  close_under_products(matrix, zeros);
  for (size_t i = 0; i < count; ++i) {
    for (size_t j = 0; j < count; ++j) {
      if (matrix[i][j] && offsets[j] && !offsets[i]) offsets[i] = zeros;
    }
  }
  // The offsets are one more column of the matrix. Unknowns that stay zero are left out.
  Tiles tiles;
  std::vector<std::vector<int>> place(count, std::vector(count + 1, -1));
  for (size_t i = 0; i < count; ++i) {
    for (size_t j = 0; j <= count && offsets[i]; ++j) {
      Node* entry = j == count ? offsets[i] : offsets[j] ? matrix[i][j] : nullptr;
      if (!entry) continue;
      place[i][j] = static_cast<int>(tiles.size());
      tiles.push_back(strong(entry));
    }
  }
  const auto compose = [&](const Tiles& earlier, const Tiles& later) {
    Tiles composed;
    for (size_t i = 0; i < count; ++i) {
      for (size_t j = 0; j <= count; ++j) {
        if (place[i][j] < 0) continue;
        Term entry = {j == count ? node_of(later[place[i][j]]) : nullptr};
        for (size_t k = 0; k < count; ++k) {
          if (place[i][k] >= 0 && place[k][j] >= 0)
            entry = entry + Term{node_of(later[place[i][k]] * earlier[place[k][j]])};
        }
        composed.push_back(entry ? strong(entry.value) : Tile(0).to(zeros->dtype));
      }
    }
    return composed;
  };
  if (std::ranges::all_of(place, [&](const std::vector<int>& row) {
        return std::count(row.begin(), row.end() - 1, -1) == std::ssize(place);
      }))
    return offsets;
  const Tiles solved = scan(compose, tiles, axis, reverse);
  for (size_t i = 0; i < count; ++i) {
    if (offsets[i]) offsets[i] = node_of(solved[place[i][count]]);
  }
  return offsets;
}

}  // namespace

/// Applies the scan's function to whole tiles, one for each of its Elements, and returns their
/// gradients, given those of its results.
std::vector<Term> Rules::reverse_combination(Node* scan, const Nodes& elements,
                                             const std::vector<Term>& gradients) {
  std::vector<Term> found;
  replay_.scoped([&] {
    Nodes leaves;
    for (size_t i = 0; i < elements.size(); ++i) {
      Node* leaf = leaves.emplace_back(scan_element(forward_.graph(), i, elements[i]->dtype));
      replay_.bind(leaf, elements[i]);
      adjoints_.define(leaf);
    }
    Nodes order;
    const Nodes combined = ScanOperands(scan).combined;
    for (Node* result : combined) define_scalars(result, order);
    for (size_t i = 0; i < combined.size(); ++i) give(combined[i], gradients[i]);
    for (auto node = order.rbegin(); node != order.rend(); ++node) reverse(*node);
    for (Node* leaf : leaves) found.push_back(adjoints_.take(leaf));
  });
  return found;
}

void Rules::reverse_scan(Node* node) {
  const std::vector<Term> given = std::exchange(components_[node], {});
  if (given.empty()) return;
  const auto [components, axis, backwards] = node->get<attr::Scan>();
  const auto count = static_cast<size_t>(components);
  const ScanOperands operands(node);
  Node* own = replay_(node);
  const Neighbours before(own->shape, axis, backwards ? 1 : -1);
  const Neighbours after(own->shape, axis, backwards ? -1 : 1);
  DType dtype = DType::Float32;
  Nodes results;
  for (size_t i = 0; i < count; ++i) {
    results.push_back(builder().pin(scan_component(own, i)));
    if (results[i]->dtype == DType::Float64) dtype = DType::Float64;
  }
  const auto filled = [&](double number) {
    return stretched_to(builder().graph.constant(Scalar::of(number), dtype), own->shape);
  };
  const auto elements = [&](const Neighbours& shift, size_t first_shifted) {
    Nodes tiles = results;
    for (Node* input : operands.inputs) tiles.push_back(replay_(input));
    for (size_t i = first_shifted; i < first_shifted + count; ++i) tiles[i] = shift.of(tiles[i]);
    for (Node* captured : operands.captured) tiles.push_back(replay_(captured));
    return tiles;
  };

  // Column j holds the slopes of y[t + 1][j] in y[t].
  Matrix jacobian(count, Nodes(count));
  Nodes offsets(count);
  const Nodes next_step = elements(after, count);
  for (size_t j = 0; j < count; ++j) {
    if (given[j]) offsets[j] = convert(given[j].tile(), dtype);
    std::vector<Term> unit(count);
    unit[j] = {filled(1), after.exists};
    adjoints_.discarding([&] {
      const std::vector<Term> slopes = reverse_combination(node, next_step, unit);
      for (size_t i = 0; i < count; ++i) {
        if (slopes[i]) jacobian[i][j] = convert(slopes[i].tile(), dtype);
      }
    });
  }
  const Nodes totals = solve_recurrence(jacobian, offsets, filled(0), axis, !backwards);

  std::vector<Term> steps;
  for (Node* total : totals) steps.push_back({total, before.exists});
  std::vector<Term> found;
  adjoints_.in_block(nullptr,
                     [&] { found = reverse_combination(node, elements(before, 0), steps); });
  for (size_t i = 0; i < count; ++i) {
    give(operands.inputs[i], found[count + i]);
    // The first result is the first input itself.
    give(operands.inputs[i], {totals[i], node_of(!strong(before.exists))});
  }
  for (size_t i = 0; i < operands.captured.size(); ++i)
    give(operands.captured[i], found[2 * count + i]);
}

}  // namespace tilewright::autodiff
