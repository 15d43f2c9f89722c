#pragma once

// Planning which saved activations are kept, moved or recomputed, and when they return. Sizes are
// in bytes and times in seconds.

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tilewright::timeline {
struct Schedule;
}

namespace tilewright::offload {

/// The time of something that does not happen.
inline constexpr double kNever = std::numeric_limits<double>::infinity();

/// A size as people type it: "2GB" and "2 gb" count in thousands, "1.5 GiB" and "512m" in 1024s.
/// Any other text is an `ArgumentError` that names the option `name`.
int64_t parse_size(std::string_view text, std::string_view name = "size");

/// A storage that forward saves for backward. Its times are those of a step that never waits.
struct Activation {
  int64_t bytes = 0;
  double saved = 0;                  ///< When forward saves it.
  double needed = kNever;            ///< When backward asks for it.
  std::optional<double> freed = {};  ///< When backward has finished with it; by default `needed`.
  std::optional<double> idle = {};   ///< When forward has finished with it; by default `saved`.

  /// Overrules the planner: it is moved, and its reload starts this long before `needed`.
  std::optional<double> lead = {};

  std::optional<double> recompute = {};  ///< How long it takes to make again, if that is possible.
  std::vector<int> sources = {};         ///< The indices of the activations that it is made from.
  int64_t workspace = 0;                 ///< The other bytes that making it takes, for a moment.
};

/// The memory and the link that a plan may use.
struct Limits {
  int64_t budget = 0;          ///< For resident storages and copies in flight together.
  double write_bandwidth = 0;  ///< Bytes a second, above 0.
  double read_bandwidth = 0;   ///< Bytes a second, above 0.
  double move_cost = 0;        ///< The seconds that moving a byte, both ways, takes from compute.
};

/// The planner's decision for one activation.
struct Decision {
  bool moved = false;       ///< Whether it is written out and reloaded.
  double reload = kNever;   ///< When its reload starts, on the clock of `Activation`.
  double wait = 0;          ///< How long backward waits for the reload.
  bool recomputed = false;  ///< Whether it is freed and made again.
  double needed = kNever;   ///< When backward or a recomputation first asks for it.
};

/// What to move, when to reload it, and what that will cost. `plan` returns it.
class Plan {
 public:
  std::vector<Decision> decisions;  ///< One for each activation.
  int64_t peak_resident = 0;        ///< The most bytes in memory at once.
  int64_t bytes_moved = 0;          ///< Each storage counts once, though it goes both ways.
  double forward_wait = 0;          ///< For writes to make room.
  double backward_wait = 0;         ///< For reloads.
  double seconds = 0;               ///< The whole step, with its waits.
  int64_t bytes_recomputed = 0;     ///< Freed in forward, and made again in backward.
  double recompute_seconds = 0;     ///< What that takes.

  /// The figures above, in one line.
  std::string summary() const;

  /// The predicted timeline: for a terminal, as a picture, and as JSON for Perfetto.
  std::string timeline() const;
  std::string svg() const;
  std::string trace() const;

 private:
  friend class PlanSimulator;
  Plan() = default;

  std::shared_ptr<const timeline::Schedule> schedule_;
};

/// Chooses what to keep, move and recompute, and when to reload, so that the step is short.
/// Resident storages and copies in flight exceed the budget only while compute is using them all.
/// Activations that fit stay in memory. Times out of order or bad limits are an `ArgumentError`.
Plan plan(std::span<const Activation> activations, const Limits& limits);

}  // namespace tilewright::offload
