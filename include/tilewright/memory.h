#pragma once

// What a kernel loads from and stores to.

#include <optional>
#include <string>

#include "tilewright/tile.h"

namespace tilewright {

class Part;

/// A tensor argument. `x(i, all)` loads a tile, and `y(i, all) = tile` stores one.
class Tensor : public detail::Handle {
 public:
  DType dtype() const;
  int rank() const;
  Tile shape(int axis) const;
  std::vector<Tile> shape() const;

  template <class... Rest>
  Part operator()(const FirstIndex& first, const Rest&... rest) const;

 protected:
  friend struct ir::Access;
  Tensor() = default;
};

/// A list of tensors of one type and rank, whose length is known only at run time.
class TensorList : public detail::Handle {
 public:
  Tile size() const;
  Tensor operator[](const Tile& index) const;

 private:
  friend struct ir::Access;
  TensorList() = default;
};

/// What indexing a tensor gives: the loaded tile, or the target of an assignment.
class Part : public Tile {
 public:
  Part(const Tensor& tensor, const Indices& index);
  Part(const Part&) = default;

  // NOLINTBEGIN(misc-unconventional-assign-operator): a store has no result
  void operator=(const Tile& value) &&;
  void operator=(const Part& value) &&;
  // NOLINTEND(misc-unconventional-assign-operator)

  // Each is a load and then a store. To add across parallel iterations, use `accumulate`.
  void operator+=(const Tile& value) &&;
  void operator-=(const Tile& value) &&;
  void operator*=(const Tile& value) &&;
  void operator/=(const Tile& value) &&;

 private:
  Tensor tensor_;
  Indices index_;
};

template <class... Rest>
Part Tensor::operator()(const FirstIndex& first, const Rest&... rest) const {
  return {*this, {first, rest...}};
}

/// A tile that a loop carries or a branch changes. Its type and shape are those of its first value.
class Variable : public Tensor {
 public:
  explicit Variable(const Tile& initial);
  Variable(Variable&&) = default;
  Variable(const Variable&) = delete;  ///< To copy one, write `Variable(first.get())`.

  /// The current value.
  Tile get() const;
  operator Tile() const { return get(); }

  Variable& operator=(const Tile& value);
  Variable& operator=(const Variable& other) { return *this = other.get(); }
  Variable& operator+=(const Tile& value);
  Variable& operator-=(const Tile& value);
  Variable& operator*=(const Tile& value);
  Variable& operator/=(const Tile& value);
};

/// A new tensor, which starts as zeros. A kernel may return it, or only use it between its loops.
/// The shape must follow from the arguments. The name is for messages, `check` and `export_to`.
Tensor output(const Shape& shape, DType dtype = DType::Float32, const std::string& name = "");

/// A snapshot of `tensor[index]`. Lanes where `where` is false are not touched and give `other`.
Tile load(const Tensor& tensor, const Indices& index, const std::optional<Tile>& where = {},
          const std::optional<Tile>& other = {});

/// Converts `value` to the tensor's type and writes it, except where `where` is false.
void store(const Tensor& tensor, const Indices& index, const Tile& value,
           const std::optional<Tile>& where = {});

/// Adds `value` to `tensor[index]`. The sum over parallel iterations is taken in an order that
/// depends on the shapes alone, and reaches the tensor when the parallel loop ends.
void accumulate(const Tensor& tensor, const Indices& index, const Tile& value,
                const std::optional<Tile>& where = {});

/// Adds `value` to `tensor[index]`, each element atomically, in no fixed order.
void atomic_add(const Tensor& tensor, const Indices& index, const Tile& value,
                const std::optional<Tile>& where = {});

}  // namespace tilewright
