#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "timeline/id.h"

namespace tilewright::timeline {

using ResourceId = Id<struct Resource>;
using PoolId = Id<struct Pool>;
using KindId = Id<struct Kind>;
using TaskId = Id<struct Task>;

inline constexpr int32_t kUnnumbered = -1;

/// Runs one task at a time, in the order they were added: an engine, a stream, a rank.
struct Resource {
  static constexpr std::string_view kNoun = "resource";
  std::string name;
  std::string group;  ///< The unit that the resource belongs to, such as "core 0". May be empty.
};

/// Memory that tasks allocate and release, in any one unit. It starts empty, and has no limit.
struct Pool {
  static constexpr std::string_view kNoun = "pool";
  std::string name;
};

/// A class of tasks, such as "load". Pictures give each kind its own colour or letter.
struct Kind {
  static constexpr std::string_view kNoun = "kind";
  std::string name;
};

struct Task {
  static constexpr std::string_view kNoun = "task";
  double duration;
  ResourceId resource;
  KindId kind;
  int32_t number;
  TaskId partner;  ///< The other task of its rendezvous, if any.
};

struct Dependency {
  static constexpr std::string_view kNoun = "dependency";
  TaskId task;  ///< Must finish before `dependent` starts.
  TaskId dependent;
  double delay;
};

struct MemoryChange {
  static constexpr std::string_view kNoun = "memory change";
  TaskId task;
  PoolId pool;
  double amount;  ///< Positive: allocated when the task starts. Negative: released when it ends.
};

/// The work to be simulated. Times, in any one unit, and amounts must be finite and not negative;
/// anything else, like an unknown id, is an `ArgumentError` and leaves the timeline as it was.
///
///     Timeline work;
///     const ResourceId copier = work.add_resource("copy in", "core 0");
///     const ResourceId vector = work.add_resource("compute", "core 0");
///     const TaskId load = work.add_task(copier, 3.0, "load", tile);
///     work.depend(work.add_task(vector, 2.0, "gelu", tile), load);
///     std::cout << render_text(simulate(std::move(work)));
class Timeline {
 public:
  ResourceId add_resource(std::string name, std::string group = {});
  PoolId add_pool(std::string name);

  /// Avoids spare capacity in the tables, which matters with millions of tasks.
  void reserve(size_t tasks, size_t dependencies) {
    tasks_.reserve(tasks);
    dependencies_.reserve(dependencies);
  }

  /// Queues a task behind the others of `resource`. Each distinct `kind` is stored once, so put
  /// what varies from task to task (the tile, the microbatch) in `number`.
  TaskId add_task(ResourceId resource, double duration, std::string_view kind,
                  int32_t number = kUnnumbered);

  /// `task` starts no sooner than `delay` after `on` finishes. The delay occupies no resource.
  void depend(TaskId task, TaskId on, double delay = 0);

  /// The two tasks start together, like a blocking send and its receive: the one that is ready
  /// first blocks its resource until the other is ready. Each keeps its own duration, and has one
  /// partner.
  void rendezvous(TaskId first, TaskId second);

  /// `task` allocates `amount` as it starts.
  void allocate(TaskId task, PoolId pool, double amount);

  /// `task` gives `amount` back as it finishes, before any allocation at that instant.
  void release(TaskId task, PoolId pool, double amount);

  /// The kind and the number: "load 3", or "F3" for a kind of one letter.
  std::string label(TaskId task) const;
  /// The group and the name: "core 0 compute".
  std::string label(ResourceId resource) const;

  const IdTable<Resource>& resources() const { return resources_; }
  const IdTable<Pool>& pools() const { return pools_; }
  const IdTable<Kind>& kinds() const { return kinds_; }
  const IdTable<Task>& tasks() const { return tasks_; }
  const IdTable<Dependency>& dependencies() const { return dependencies_; }
  const IdTable<MemoryChange>& memory_changes() const { return memory_changes_; }

 private:
  KindId intern(std::string_view kind);
  void require_memory_change(TaskId task, PoolId pool, double amount) const;

  IdTable<Resource> resources_;
  IdTable<Pool> pools_;
  IdTable<Kind> kinds_;
  IdTable<Task> tasks_;
  IdTable<Dependency> dependencies_;
  IdTable<MemoryChange> memory_changes_;
  std::map<std::string, KindId, std::less<>> kind_by_name_;
};

}  // namespace tilewright::timeline
