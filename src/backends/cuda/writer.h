#pragma once

#include <map>
#include <tuple>

#include "backends/cuda/recipe.h"
#include "backends/source/spelling.h"
#include "backends/source/writer.h"

namespace tilewright::cuda {

using source::literal;
using source::storage_type;
using source::value_type;

/// An element-wise operation in the prelude's terms. Integers may wrap.
std::string spell(ir::Op op, DType from, DType to, const std::vector<std::string>& operands);

/// Leaves to the host all that follows from the arguments, and notes in a recipe what it asked for.
class Writer : public source::Writer {
 public:
  explicit Writer(Recipe& recipe);

  /// Has the launch find room for a buffer, and gives its address.
  std::string allocate(const ir::Node* buffer, Home home);
  std::string capacity_of(const ir::Node* buffer) const;

  /// The place of a value that passes between stages. A key has one from its first request on.
  std::string saved(const void* key, DType dtype);
  bool is_saved(const void* key) const { return saved_.contains(key); }

  /// A call that tells the host of a failed Check.
  std::string report(const ir::Node* check);

  /// Whether a table must reach the device before the first stage.
  bool has_table() const;

 private:
  bool is_given(const ir::Node* node) const override;
  std::string expression(const ir::Node* node, const std::vector<std::string>& operands) override;

  static std::string word(int number);
  std::string input(Recipe::Input::Kind kind, int64_t parameter, int64_t index = 0);
  std::string member(const ir::Node* tensor, const std::string& position);

  Recipe& recipe_;
  std::map<std::tuple<Recipe::Input::Kind, int64_t, int64_t>, int> words_;  ///< Of the inputs.
  std::map<const ir::Node*, Recipe::Allocation> allocations_;
  std::map<const void*, int> saved_;
};

}  // namespace tilewright::cuda
