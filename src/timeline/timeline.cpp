#include "timeline/timeline.h"

#include <cmath>
#include <utility>

#include "support/text.h"
#include "tilewright/error.h"
#include "timeline/escape.h"

namespace tilewright::timeline {
namespace {

bool is_quantity(double value) { return std::isfinite(value) && value >= 0; }

[[noreturn]] void refuse_quantity(std::string_view what, std::string_view task, double value) {
  throw ArgumentError(cat("timeline: the ", what, " of ", in_quotes(task), " is ", value,
                          "; it must be finite and not negative"));
}

std::string task_label(std::string_view kind, int32_t number) {
  std::string label(kind);
  if (number == kUnnumbered) return label;
  if (label.size() > 1) label += ' ';
  return label + std::to_string(number);
}

}  // namespace

void refuse_unknown_id(std::string_view noun, uint32_t index, size_t count) {
  if (index == Id<void>::kNone) throw ArgumentError(cat("timeline: the ", noun, " id is unset"));
  throw ArgumentError(cat("timeline: there is no ", noun, " ", index, "; ids count from 0, and ",
                          count, count == 1 ? " has" : " have", " been added"));
}

void refuse_too_many(std::string_view noun) {
  throw ArgumentError(
      cat("timeline: cannot add another ", noun, "; the limit is ", Id<void>::kNone));
}

ResourceId Timeline::add_resource(std::string name, std::string group) {
  return resources_.add({std::move(name), std::move(group)});
}

PoolId Timeline::add_pool(std::string name) { return pools_.add({std::move(name)}); }

TaskId Timeline::add_task(ResourceId resource, double duration, std::string_view kind,
                          int32_t number) {
  resources_.require(resource);
  if (!is_quantity(duration)) refuse_quantity("duration", task_label(kind, number), duration);
  if (number < kUnnumbered) refuse_quantity("number", kind, number);
  return tasks_.add({duration, resource, intern(kind), number, {}});
}

void Timeline::depend(TaskId task, TaskId on, double delay) {
  tasks_.require(task);
  tasks_.require(on);
  if (!is_quantity(delay)) refuse_quantity("delay", label(task), delay);
  dependencies_.add({on, task, delay});
}

void Timeline::rendezvous(TaskId first, TaskId second) {
  for (const TaskId task : {first, second}) {
    if (const TaskId partner = tasks_[task].partner) {
      throw ArgumentError(cat("timeline: ", in_quotes(label(task)), " already meets ",
                              in_quotes(label(partner)), "; a task has only one partner"));
    }
  }
  if (first == second) {
    throw ArgumentError(cat("timeline: ", in_quotes(label(first)), " cannot meet itself"));
  }
  tasks_[first].partner = second;
  tasks_[second].partner = first;
}

void Timeline::allocate(TaskId task, PoolId pool, double amount) {
  require_memory_change(task, pool, amount);
  if (amount > 0) memory_changes_.add({task, pool, amount});
}

void Timeline::release(TaskId task, PoolId pool, double amount) {
  require_memory_change(task, pool, amount);
  if (amount > 0) memory_changes_.add({task, pool, -amount});
}

std::string Timeline::label(TaskId task) const {
  return task_label(kinds_[tasks_[task].kind].name, tasks_[task].number);
}

std::string Timeline::label(ResourceId resource) const {
  const auto& [name, group] = resources_[resource];
  return group.empty() ? name : group + " " + name;
}

KindId Timeline::intern(std::string_view kind) {
  if (const auto known = kind_by_name_.find(kind); known != kind_by_name_.end()) {
    return known->second;
  }
  return kind_by_name_.emplace(kind, kinds_.add({std::string(kind)})).first->second;
}

void Timeline::require_memory_change(TaskId task, PoolId pool, double amount) const {
  tasks_.require(task);
  pools_.require(pool);
  if (!is_quantity(amount)) refuse_quantity("memory amount", label(task), amount);
}

}  // namespace tilewright::timeline
