#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>
#include <utility>
#include <vector>

#include "support/interrupt.h"

namespace tilewright::timeline {

/// Names one `Thing` of a timeline, counting from 0 in the order they were added. By default it
/// names nothing, and is false.
template <class Thing>
struct Id {
  static constexpr uint32_t kNone = std::numeric_limits<uint32_t>::max();

  uint32_t index = kNone;

  explicit operator bool() const { return index != kNone; }
  bool operator==(const Id&) const = default;
};

[[noreturn]] void refuse_unknown_id(std::string_view noun, uint32_t index, size_t count);
[[noreturn]] void refuse_too_many(std::string_view noun);

/// A vector with a `Row` for each `Thing`, indexed by id. An unknown id is an `ArgumentError`.
/// Every long job on a timeline fills or walks these tables, so they poll for an interrupt.
template <class Thing, class Row = Thing>
class IdTable {
 public:
  IdTable() = default;
  explicit IdTable(size_t size, const Row& row = {}) : rows_(size, row) {}

  Id<Thing> add(Row row) {
    if (rows_.size() == Id<Thing>::kNone) refuse_too_many(Thing::kNoun);
    poll_interrupt(rows_.size());
    rows_.push_back(std::move(row));
    return {size() - 1};
  }

  void reserve(size_t size) { rows_.reserve(size); }

  void require(Id<Thing> id) const {
    if (id.index >= rows_.size()) refuse_unknown_id(Thing::kNoun, id.index, rows_.size());
  }

  Row& operator[](Id<Thing> id) {
    require(id);
    return rows_[id.index];
  }
  const Row& operator[](Id<Thing> id) const {
    require(id);
    return rows_[id.index];
  }

  /// Calls `visit(id, row)` for each row, in order.
  template <class Visit>
  void for_each(Visit visit) const {
    for (uint32_t index = 0; index < size(); ++index) {
      poll_interrupt(index);
      visit(Id<Thing>{index}, rows_[index]);
    }
  }

  uint32_t size() const { return static_cast<uint32_t>(rows_.size()); }
  bool empty() const { return rows_.empty(); }
  auto begin() const { return rows_.begin(); }
  auto end() const { return rows_.end(); }

 private:
  std::vector<Row> rows_;
};

}  // namespace tilewright::timeline
