#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tilewright/offload.h"

namespace tilewright::offload {

/// What one step did on one device. Sizes are in bytes, and times in seconds.
struct Report {
  struct SavedTensor {
    std::string name;
    int64_t bytes;
    bool moved, recomputed;
  };

  int64_t step = 0;  ///< Counts from 1.
  int64_t budget = 0;
  int64_t bytes_saved = 0;
  int64_t peak_resident = 0;
  int64_t bytes_moved = 0;  ///< Each storage counts once.
  int64_t bytes_recomputed = 0;
  int64_t bytes_written = 0;
  int64_t bytes_read = 0;
  std::optional<double> write_bandwidth, read_bandwidth;
  int64_t prefetched = 0;  ///< Reloads that started before backward asked.
  int64_t misses = 0;      ///< Reloads that started only when backward asked.
  double seconds = 0;
  double forward_wait = 0;
  double backward_wait = 0;
  double recompute_seconds = 0;
  std::optional<double> predicted_forward_wait, predicted_backward_wait, predicted_seconds;
  std::map<std::string, int64_t> stayed;  ///< Bytes outside the budget, by the reason.
  std::vector<SavedTensor> largest;
  std::vector<Activation> activations;
  std::shared_ptr<const timeline::Schedule> schedule;

  std::string summary() const;
  std::string trace() const;
};

}  // namespace tilewright::offload
