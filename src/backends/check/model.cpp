#include "backends/check/model.h"

#include <cmath>
#include <utility>

#include "support/text.h"

namespace tilewright {

void Device::validate() const {
  const auto demand = [](bool holds, const char* name, auto value, const char* rule) {
    if (!holds) throw ArgumentError(cat("Device: ", name, " is ", value, ", but must be ", rule));
  };
  demand(cores >= 1 && cores <= 1024, "cores", cores, "from 1 to 1024");
  demand(local_bytes >= 0, "local_bytes", local_bytes, "at least 0");
  demand(copy_alignment >= 1, "copy_alignment", copy_alignment, "at least 1");
  demand(preferred_copy_bytes >= 1, "preferred_copy_bytes", preferred_copy_bytes, "at least 1");
  demand(copy_latency >= 0 && copy_latency <= 1e6, "copy_latency", copy_latency,
         "from 0 to 1e6 seconds");
  demand(copy_bandwidth >= 1e-6, "copy_bandwidth", copy_bandwidth,
         "a positive number of bytes a second");
  demand(vector_rate >= 1e-6, "vector_rate", vector_rate,
         "a positive number of operations a second");
}

namespace check {

DeviceModel::Core& DeviceModel::core() {
  while (cores_.size() <= current_) {
    const std::string name = cat("core ", cores_.size());
    Core& added = cores_.emplace_back();
    for (const Engine engine : {kCopyIn, kCompute, kCopyOut})
      added.engines[engine] = {timeline_.add_resource(kEngineNames[engine], name), {}, joined_};
  }
  return cores_[current_];
}

double DeviceModel::copy_time(int64_t bytes) const {
  const auto unit = static_cast<double>(device_.preferred_copy_bytes);
  return device_.copy_latency +
         std::ceil(static_cast<double>(bytes) / unit) * unit / device_.copy_bandwidth;
}

// The timeline counts microseconds, as trace viewers do.
void DeviceModel::add_task(Core& core, Engine engine, double seconds) {
  constexpr const char* kKinds[] = {"in", "compute", "out"};
  EngineQueue& queue = core.engines[engine];
  const timeline::TaskId task = timeline_.add_task(queue.resource, seconds * 1e6, kKinds[engine],
                                                   static_cast<int32_t>(queue.tasks.size()));
  for (const timeline::TaskId earlier : std::exchange(queue.waits, {}))
    timeline_.depend(task, earlier);
  queue.tasks.push_back(task);
}

void DeviceModel::end_compute_task(Core& core) {
  if (const std::optional<double> seconds = std::exchange(core.computing, {}))
    add_task(core, kCompute, *seconds);
}

void DeviceModel::compute(int64_t operations) {
  if (operations == 0) return;
  core().computing =
      core().computing.value_or(0) + static_cast<double>(operations) / device_.vector_rate;
}

void DeviceModel::access(int64_t bytes) {
  if (bytes > 0) core().computing = core().computing.value_or(0) + copy_time(bytes);
}

void DeviceModel::touch(Buffer& buffer, bool writes) {
  Core& own = core();
  for (const Engine engine : {kCopyIn, kCopyOut}) {
    if (buffer[engine] == 0 || (engine == kCopyOut && !writes)) continue;
    // A read starts a new compute task, so that earlier arithmetic does not wait for an inbound
    // copy. A write does not: the arithmetic before it would be writing to this buffer already.
    if (!writes) end_compute_task(own);
    own.engines[kCompute].waits.push_back(
        own.engines[engine].tasks[std::exchange(buffer[engine], 0) - 1]);
  }
  own.computing = own.computing.value_or(0);
  buffer[kCompute] = own.engines[kCompute].tasks.size() + 1;
}

void DeviceModel::copy(Buffer& buffer, Engine engine, int64_t bytes) {
  Core& own = core();
  end_compute_task(own);
  for (const Engine other : {kCopyIn, kCompute, kCopyOut}) {
    if (other != engine && buffer[other] > 0)
      own.engines[engine].waits.push_back(own.engines[other].tasks[buffer[other] - 1]);
  }
  add_task(own, engine, copy_time(bytes));
  buffer[engine] = own.engines[engine].tasks.size();
  own.copied = true;
}

std::vector<timeline::TaskId> DeviceModel::last_tasks(const Core& core) {
  std::vector<timeline::TaskId> tasks;
  for (const EngineQueue& queue : core.engines) {
    if (!queue.tasks.empty()) tasks.push_back(queue.tasks.back());
  }
  return tasks;
}

void DeviceModel::barrier() {
  if (cores_.size() <= current_ || !std::exchange(core().copied, false)) return;
  end_compute_task(core());
  for (EngineQueue& queue : core().engines) {
    for (const timeline::TaskId task : last_tasks(core())) queue.waits.push_back(task);
  }
}

void DeviceModel::join_cores() {
  joined_.clear();
  for (Core& each : cores_) {
    end_compute_task(each);
    for (const timeline::TaskId task : last_tasks(each)) joined_.push_back(task);
  }
  for (Core& each : cores_) {
    for (EngineQueue& queue : each.engines) queue.waits = joined_;
  }
  current_ = 0;
}

timeline::Schedule DeviceModel::finish() {
  join_cores();
  return timeline::simulate(std::move(timeline_));
}

}  // namespace check
}  // namespace tilewright
