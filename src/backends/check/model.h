#pragma once

#include <array>
#include <optional>
#include <vector>

#include "tilewright/check.h"
#include "timeline/schedule.h"

namespace tilewright::check {

enum Engine : size_t { kCopyIn, kCompute, kCopyOut };
inline constexpr const char* kEngineNames[] = {"copy in", "compute", "copy out"};

/// Turns what a kernel does into tasks for the engines of a Device. Each engine does its own tasks
/// in program order and runs ahead of the others, until it needs a buffer that another engine is
/// still using.
class DeviceModel {
 public:
  /// The last use of a buffer by each engine, as a count of that engine's tasks; 0 for none.
  using Buffer = std::array<size_t, 3>;

  explicit DeviceModel(const Device& device) : device_(device) {}

  /// Later work runs on the core that this parallel iteration is assigned to.
  void move_to(int64_t iteration) { current_ = iteration % device_.cores; }

  void compute(int64_t operations);

  /// A load or store that goes straight to a tensor, and stalls the compute engine.
  void access(int64_t bytes);

  /// The compute engine reads or writes a local buffer.
  void touch(Buffer& buffer, bool writes);
  void copy(Buffer& buffer, Engine engine, int64_t bytes);

  /// All later work waits for all earlier work: on this core, or on every one.
  void barrier();
  void join_cores();

  timeline::Schedule finish();

 private:
  struct EngineQueue {
    timeline::ResourceId resource;
    std::vector<timeline::TaskId> tasks;
    std::vector<timeline::TaskId> waits;  ///< The dependencies of its next task.
  };
  struct Core {
    std::array<EngineQueue, 3> engines;
    std::optional<double> computing;  ///< The length of a compute task that may still grow.
    bool copied = false;              ///< A copy has started since the last barrier.
  };

  Core& core();
  double copy_time(int64_t bytes) const;
  void add_task(Core& core, Engine engine, double seconds);
  void end_compute_task(Core& core);
  static std::vector<timeline::TaskId> last_tasks(const Core& core);

  const Device& device_;
  timeline::Timeline timeline_;
  std::vector<Core> cores_;
  std::vector<timeline::TaskId> joined_;
  size_t current_ = 0;
};

}  // namespace tilewright::check
