#pragma once

#include <map>
#include <tuple>

#include "backends/cuda/launch_spec.h"
#include "backends/source/spelling.h"
#include "backends/source/writer.h"

namespace tilewright::cuda {

using source::identity_of;
using source::literal;
using source::storage_type;
using source::value_type;

/// An element-wise operation in the prelude's terms. Integers may wrap.
std::string spell(ir::Op op, DType from, DType to, const std::vector<std::string>& operands);

/// Writes CUDA. A value that follows from the arguments is left for the host to compute, and is
/// recorded in a LaunchSpec.
class Writer : public source::Writer {
 public:
  /// With `narrow_offsets`, every element of a tensor is less than 2^30 from its first.
  Writer(LaunchSpec& spec, bool narrow_offsets);

  /// The address at `offset`, and then `further` elements along the same row.
  std::string pointer(const ir::Node* memory, ir::Node* offset, const std::string& further = "");

  /// Has the launch find room for a buffer, and gives its address.
  std::string allocate(const ir::Node* buffer, MemorySpace space);
  std::string capacity_of(const ir::Node* buffer) const;

  /// The place in the workspace of a value that passes between stages. The first call for a key
  /// allocates it.
  std::string saved(const void* key, DType dtype);
  bool is_saved(const void* key) const { return saved_.contains(key); }

  /// A call that tells the host of a failed Check.
  std::string report(const ir::Node* check);

  /// Whether a table must reach the device before the first stage.
  bool has_table() const;

  bool may_lock = false;  ///< Set when an atomic is written that may take the mailbox's lock.

 private:
  bool is_narrow(ir::Range range) const override {
    return ir::range_of(DType::Int32).contains(range);
  }
  bool is_given(const ir::Node* node) const override;
  std::string expression(const ir::Node* node, const std::vector<std::string>& operands) override;

  std::string narrowed(const ir::Node* memory, const std::string& offset) const;
  static std::string word(int number);
  std::string input(LaunchSpec::Input::Kind kind, int64_t parameter, int64_t index = 0);
  std::string member(const ir::Node* tensor, const std::string& position);

  LaunchSpec& spec_;
  const bool narrow_offsets_;
  std::map<std::tuple<LaunchSpec::Input::Kind, int64_t, int64_t>, int> words_;  ///< By input.
  std::map<const ir::Node*, LaunchSpec::Allocation> allocations_;
  std::map<const void*, int> saved_;
};

}  // namespace tilewright::cuda
