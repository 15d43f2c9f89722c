#pragma once

#include <functional>
#include <unordered_map>

#include "backends/check/region.h"

namespace tilewright::check {

/// For each element of a tensor, an event that wrote it and one that read it; 0 for none.
struct History {
  std::vector<uint32_t> writes;
  std::vector<uint32_t> reads;
};

/// Finds elements that two iterations of a parallel loop both touch. Iterations run in order, and
/// events are numbered in order, so an event's number alone says whether it is another iteration's.
class Races {
 public:
  explicit Races(const Progress& progress) : progress_(progress) {}

  /// The steps of the current parallel loop's iteration with a given number.
  using Iterations = std::function<std::vector<Step>(int64_t)>;

  /// Starts a parallel loop, whose accesses cannot race with earlier ones. Code between parallel
  /// loops is a loop of one iteration.
  void begin_loop(Iterations iterations);
  void begin_iteration(int64_t number);

  void read(const ir::Node* load, const Region& tensor, const Lanes& lanes);
  void write(const ir::Node* store, const Region& tensor, const Lanes& lanes);

  /// Notes a write that happens after all iterations have ended.
  void write_after_loop(const ir::Node* store, const Region& tensor, int64_t element);

  /// The last store to an element, or null.
  const ir::Node* writer_of(const Region& tensor, int64_t element) const;

 private:
  struct Event {
    const ir::Node* site;
    int64_t iteration;
  };

  uint32_t event_for(const ir::Node* site);
  bool is_from_another_iteration(uint32_t event) const {
    return event >= loop_start_ && event < iteration_start_;
  }
  bool is_atomic(uint32_t event) const {
    return events_[event].site->update() == ir::Update::AtomicAdd;
  }
  [[noreturn]] void report(const ir::Node* site, const Region& tensor, int64_t element,
                           uint32_t event) const;

  const Progress& progress_;
  Iterations iterations_;
  std::vector<Event> events_ = {{nullptr, 0}};
  std::unordered_map<const ir::Node*, uint32_t> latest_;
  uint32_t loop_start_ = 1;
  uint32_t iteration_start_ = 1;
  int64_t iteration_ = 0;
};

}  // namespace tilewright::check
