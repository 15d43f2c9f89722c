#include <cmath>
#include <cstdint>
#include <locale>
#include <map>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/interrupt.h"
#include "support/text.h"
#include "tilewright/error.h"
#include "timeline/escape.h"
#include "timeline/render.h"

namespace tilewright::timeline {
namespace {

constexpr double kMaxMicroseconds = 9e15;  // viewers count nanoseconds in 64 bits

/// Whole nanoseconds, printed as the format's microseconds. Rounding both ends of each task keeps
/// neighbours from overlapping slightly, which viewers would draw as nesting.
struct Nanoseconds {
  int64_t count;
};

std::ostream& operator<<(std::ostream& out, Nanoseconds time) {
  out << time.count / 1000;
  const int64_t rest = time.count % 1000;
  return rest == 0 ? out : out << '.' << rest / 100 << rest / 10 % 10 << rest % 10;
}

class TraceWriter {
 public:
  TraceWriter(const Schedule& schedule, const RenderOptions& options)
      : schedule_(schedule), timeline_(schedule.timeline), options_(options) {
    json_.imbue(std::locale::classic());
    json_.precision(15);
  }

  std::string write() && {
    json_ << R"({"displayTimeUnit":"ns","otherData":{"title":)" << json_string(options_.title)
          << R"(,"time_unit":)" << json_string(options_.time_unit) << R"(,"microseconds_per_unit":)"
          << options_.microseconds_per_unit << R"(},"traceEvents":[)";
    write_tasks(write_threads());
    write_counters();
    json_ << "\n]}\n";
    return std::move(json_).str();
  }

 private:
  /// Returns each resource's process.
  IdTable<Resource, int> write_threads() {
    std::map<std::string_view, int> process_of_group;
    IdTable<Resource, int> processes;
    timeline_.resources().for_each([&](ResourceId id, const Resource& resource) {
      int& process = process_of_group[resource.group];
      if (process == 0) process = add_process(resource.group);
      processes.add(process);
      event("M", "thread_name", process, R"("tid":)", thread(id), R"(,"args":{"name":)",
            json_string(resource.name), "}");
    });
    return processes;
  }

  void write_tasks(const IdTable<Resource, int>& processes) {
    std::vector<bool> critical(timeline_.tasks().size());
    for (const TaskId task : schedule_.critical_path) critical[task.index] = true;

    timeline_.tasks().for_each([&](TaskId id, const Task& task) {
      if (!schedule_.ran(id)) return;
      const Nanoseconds start = to_trace(schedule_.start[id]);
      const Nanoseconds duration{to_trace(schedule_.finish(id)).count - start.count};
      event("X", timeline_.label(id), processes[task.resource], R"("tid":)", thread(task.resource),
            R"(,"ts":)", start, R"(,"dur":)", duration,
            critical[id.index] ? R"(,"args":{"critical_path":true})" : "");
    });
  }

  void write_counters() {
    // Counters are told apart by process and name, and pools may share a name.
    timeline_.pools().for_each([&](PoolId id, const Pool& pool) {
      const int process = add_process(pool.name);
      for (const PoolUse::Step& step : schedule_.pools[id].curve) {
        event("C", pool.name, process, R"("ts":)", to_trace(step.time), R"(,"args":{"allocated":)",
              step.level, "}");
      }
    });
  }

  /// Each process repeats the title, which viewers hide, since it may say that times are modelled.
  int add_process(std::string_view name) {
    const std::string_view colon = options_.title.empty() || name.empty() ? "" : ": ";
    event("M", "process_name", ++processes_, R"("args":{"name":)",
          json_string(cat(options_.title, colon, name)), "}");
    return processes_;
  }

  /// Thread ids are above all process ids, since viewers treat an equal id as the main thread.
  int64_t thread(ResourceId resource) const {
    return int64_t{1} + timeline_.resources().size() + timeline_.pools().size() + resource.index;
  }

  Nanoseconds to_trace(double time) const {
    return {std::llround(time * options_.microseconds_per_unit * 1000)};
  }

  template <class... Fields>
  void event(std::string_view phase, std::string_view name, int process, const Fields&... fields) {
    poll_interrupt();
    json_ << std::exchange(separator_, ",\n") << R"({"ph":")" << phase << R"(","name":)"
          << json_string(name) << R"(,"pid":)" << process << ',';
    (json_ << ... << fields) << '}';
  }

  const Schedule& schedule_;
  const Timeline& timeline_;
  const RenderOptions& options_;
  std::ostringstream json_;
  std::string_view separator_ = "\n";
  int processes_ = 0;
};

}  // namespace

std::string render_trace(const Schedule& schedule, const RenderOptions& options) {
  const double scale = options.microseconds_per_unit;
  if (!std::isfinite(scale) || scale <= 0) {
    throw ArgumentError(
        cat("timeline: microseconds_per_unit is ", scale, "; it must be finite and above 0"));
  }
  if (schedule.makespan * scale > kMaxMicroseconds) {
    throw ArgumentError(cat("timeline: a trace holds at most ", kMaxMicroseconds,
                            " microseconds, not ", schedule.makespan * scale,
                            "; lower microseconds_per_unit"));
  }
  return TraceWriter(schedule, options).write();
}

}  // namespace tilewright::timeline
