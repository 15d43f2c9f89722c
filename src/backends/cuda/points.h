#pragma once

// The sinks of a nest, at the points that one thread takes along its last axis.

#include <map>

#include "backends/cuda/accesses.h"
#include "backends/cuda/writer.h"
#include "passes/assumptions.h"

namespace tilewright::cuda {

/// What the writers of one stage share.
struct Context {
  Writer& out;
  const Stage& stage;
  passes::Assumptions& assumptions;
  passes::WrittenTensors written;
};

std::string combine(const ir::Node* fold, const std::string& a, const std::string& b);

/// One element's Write, as a statement.
std::string write_of(Writer& out, const ir::Node* sink);

/// Writes the sinks for whole packs, with wide loads and stores where it can, or a point at a time.
class PointWriter {
 public:
  /// Where a pack lies: its first position along the last axis, and its step along each axis.
  struct Pack {
    std::string position;
    std::string advance;  ///< From the thread's first position along the last axis.
    std::vector<std::string> steps;
  };

  PointWriter(const Context& context, const ir::Node* nest);

  bool uses_registers() const { return !from_registers_.empty() || writes_registers_; }

  /// Whether it touches no memory. Points beyond its extents can then be computed like the others,
  /// with no branch, since nothing uses their values.
  bool stays_in_registers() const { return stays_in_registers_; }

  bool has_wide_accesses() const { return !wide_.empty(); }

  /// Bytes that a thread loads for one pack.
  int64_t bytes_loaded() const;

  /// The register that an access takes for the point `l` of a pack.
  std::string register_of(const ir::Node* access, const Pack& pack);

  /// Reads the registers that have one value for the whole of the present row.
  void start_row(const Pack& pack);

  /// Whether the present row allows wide accesses. It is empty if every row does.
  std::string row_is_aligned();

  /// `count` whole packs, leaving out those that start at or after `end`. `pack` may mention `u`,
  /// which counts them. All their loads are issued before any is used.
  void write_packs(const Pack& pack, int count, const std::string& end);

  /// The points of one pack that lie before `end`, an element at a time.
  void write_singly(const Pack& pack, const std::string& end);

  /// All points of a pack, for a nest that stays in registers. Its folds keep the axes `kept`.
  void write_all(const Pack& pack, unsigned kept);

  /// The variable that each fold adds to. Its text may mention `l`, the point's place in its pack.
  std::map<const ir::Node*, std::string> totals;

 private:
  using Names = std::map<const ir::Node*, std::string>;

  ir::Node* row_offset(const ir::Node* access) const;
  std::string address_of(const ir::Node* access, const Pack& pack);
  bool is_known_aligned(const Access& access) const;
  void bind_register(const ir::Node* read, const Pack& pack);
  std::string once_per_point() const;
  std::string pack_type(const ir::Node* access) const;
  void for_each_point(const Pack& pack, const std::string& condition,
                      const std::function<void()>& fill);
  std::string mask_of(const ir::Node* access, const Pack& pack);
  void bind_loaded(const Names& loaded, const Names& quotients);
  Names write_divisions(const Pack& pack, const Names& loaded);
  void write_copy(const Pack& pack);
  void write_pack(const Pack& pack, const Names& loaded);
  void write_sinks(const Pack& pack, const Names& staged, const std::string& counts = "");

  const Context& context_;
  Writer& out_;
  const ir::Node* nest_;
  const ThreadLayout& threads_;
  int size_;
  std::vector<Access> wide_;
  ir::Nodes from_registers_;
  bool writes_registers_ = false;
  bool stays_in_registers_;
};

}  // namespace tilewright::cuda
