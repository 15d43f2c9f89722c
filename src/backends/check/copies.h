#pragma once

#include "backends/check/region.h"

namespace tilewright::check {

/// The copies that a core has started and not waited for. The checker moves their data at once. A
/// kernel cannot tell, since it is an error to touch the data before waiting.
class PendingCopies {
 public:
  PendingCopies(const Device& device, const Progress& progress)
      : device_(device), progress_(progress) {}

  void start(const ir::Node* site, const Region& source, const Lanes& from, const Region& target,
             const Lanes& to);

  /// Fails if the lanes are being filled by a copy, or if this writes lanes that one is reading.
  void check_access(const ir::Node* site, const Region& region, const Lanes& lanes) const;

  void wait_for(const Region& buffer);
  void wait_for_all() { sides_.clear(); }

 private:
  /// The source or the target of a copy.
  struct Side {
    const ir::Node* site;
    const Region* buffer;  ///< The local end of the copy.
    const char* memory;
    std::vector<int64_t> elements;  ///< Sorted.
    bool is_target;
  };

  void add_side(const ir::Node* site, const Region* buffer, const Region& region,
                const Lanes& lanes, bool is_target);

  const Device& device_;
  const Progress& progress_;
  std::vector<Side> sides_;
};

}  // namespace tilewright::check
