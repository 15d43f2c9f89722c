#pragma once

#include <deque>

#include "backends/check/region.h"

namespace tilewright::check {

/// A queue at run time. A core runs one sequential program, so any wait for a buffer is a deadlock.
class Ring {
 public:
  /// The right to use one buffer, from an acquire or a pop until a push or a release.
  struct Lease {
    Ring* ring;
    size_t position;
    const ir::Node* began;
    const ir::Node* ended = nullptr;
  };

  Ring(const ir::Node* queue, const Extents& shape, const Progress& progress);

  Lease acquire(const ir::Node* site);
  Lease pop(const ir::Node* site);
  void push(const ir::Node* site, Lease& lease);
  void release(const ir::Node* site, Lease& lease);

  /// The leased buffer, for `site` to use. Fails if the lease has ended.
  Region& use(const ir::Node* site, const Lease& lease);

  /// Fails if a buffer has not been released.
  void check_all_released() const;

  std::deque<Region> buffers;

 private:
  std::string state_of(size_t position) const;
  Lease lend(const ir::Node* site, size_t position);

  const ir::Node* queue_;
  const Progress& progress_;
  std::vector<const ir::Node*> last_;  ///< What was last done to each buffer; null when it is free.
  std::deque<size_t> pushed_;
  size_t next_ = 0;
};

}  // namespace tilewright::check
