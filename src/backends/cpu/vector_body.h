#pragma once

#include <map>
#include <string>
#include <tuple>
#include <unordered_map>

#include "backends/cpu/streaming.h"
#include "backends/cpu/writer.h"
#include "ir/arith.h"

namespace tilewright::cpu {

/// Whether a nest vectorised along `axis` needs lanes of 64 bits. Addresses that advance by a fixed
/// step stay scalar, and do not count.
bool needs_wide_lanes(const ir::Node* nest, ir::Node* axis);

/// Whether an access has a stride along `axis` that is short enough for shuffles.
bool is_shuffled(const ir::Node* access, ir::Node* axis);

/// Writes the body of a nest for one vector of points, which starts where `axis` is now bound.
class VectorBody {
 public:
  /// Which tensors may be streamed, and the name of the nest's `Streams`, which decides at run
  /// time.
  struct Streaming {
    const Streamable& outputs;
    std::string name;
  };

  using Names = std::unordered_map<const ir::Node*, std::string>;

  /// `count` is how many lanes are inside the nest; empty means all.
  VectorBody(Writer& out, ir::Node* axis, int lanes, const std::string& count, Streaming streaming);

  /// Looks among the sinks for accesses that take the even and the odd elements of one row.
  void find_pairs(const ir::Nodes& sinks);

  /// Computes the operands of `node` for several vectors, one operation of each in turn. A shift
  /// turns an expression for the first vector into that for another.
  void interleave(const ir::Node* node, std::span<ir::Substitution> shifts);

  /// Computes all that `sink` needs. A nest does so for every sink before it performs any.
  void prepare(const ir::Node* sink);

  /// Performs a Write, a Check, a Prefetch, or a Fold whose target changes from lane to lane.
  void perform(const ir::Node* sink);

  /// Folds the value of `fold` into a vector variable.
  void accumulate(const ir::Node* fold, const std::string& accumulator);

  /// A name for the vector of `node`.
  std::string vector(ir::Node* node);

  /// Gives `node` the name of a vector that exists already.
  void bind(const ir::Node* node, const std::string& name) { vectors_[node] = name; }

 private:
  std::string spell_vector(ir::Node* node);
  std::string spell_read(const ir::Node* read);
  std::string spell_raw(const ir::Node* read);
  std::string spell_ramp_comparison(const ir::Node* comparison);
  std::string address(const ir::Node* access);
  const ir::Node* neighbour(const ir::Node* access, int64_t distance) const;
  bool moves_bits(const ir::Node* sink) const;
  void write(const ir::Node* sink);
  void check(const ir::Node* sink);

  /// The value of `node` in the lane called `lane`.
  std::string in_lane(ir::Node* node);

  /// The lanes that are inside the nest and where `mask` holds, as bits.
  std::string live(ir::Node* mask);
  bool is_full(const ir::Node* mask) const { return count_.empty() && ir::is_constant(mask, true); }

  Writer& out_;
  ir::Node* axis_;
  int lanes_;
  std::string count_;
  std::string inside_;
  Streaming streaming_;
  /// The accesses that take every second element, by operation, memory and offset.
  std::map<std::tuple<ir::Op, ir::Node*, ir::Node*>, const ir::Node*> alternating_;
  Names vectors_;
  Names moved_;  ///< By sink: bits that need no widening.
};

}  // namespace tilewright::cpu
