#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "offload/order.h"
#include "offload/residency.h"

namespace tilewright::offload {

/// Offloads the saved storages of one device. It records each step, and plans the next from that.
/// Any thread may call it. It has no thread of its own, and uses storages only during calls.
class Engine final : public std::enable_shared_from_this<Engine>, private Residency::Adviser {
 public:
  /// Keeps a storage for backward. The last one for a storage frees its memory and its copy.
  class Saved {
   public:
    Saved(std::shared_ptr<Engine> engine, std::unique_ptr<Ticket> ticket)
        : engine_(std::move(engine)), ticket_(std::move(ticket)) {}
    Saved(Saved&&) = default;
    ~Saved();

    /// The storage, for work on `stream`, as often as it is asked for. It stays in memory while it
    /// is `shared`. Throws an Error if it cannot be read.
    std::shared_ptr<Storage> load(Stream stream = 0) const;

   private:
    std::shared_ptr<Engine> engine_;
    std::unique_ptr<Ticket> ticket_;
  };

  /// In a forked child the engine is never destroyed, since its file and threads are the parent's.
  static std::shared_ptr<Engine> create(int64_t budget, std::unique_ptr<Store> store);

  /// Also ends the step, unless an earlier forward still awaits its backward.
  void begin_forward(std::optional<Appointment> appointment = {});
  void end_forward(Stream stream = 0);
  void abandon_forward();

  /// Waits, if it must, until the storage fits.
  Saved save(std::shared_ptr<Storage> storage, std::string name, Stream stream = 0);

  /// Notes a saved storage that is no business of the budget's.
  void pass_over(const std::string& reason, uintptr_t identity, int64_t bytes);

  /// A pipeline is about to run the action at `position` in its schedule.
  void reach(int64_t position, Stream stream = 0);

  /// Waits until what a schedule reloads at `reload_at` has left memory.
  void await_offload(int64_t reload_at, Stream stream = 0);

  /// Why the first write that failed did; it is told once.
  std::string take_warning();

  Report report();

 private:
  class Turn;

  /// How much of the forecast has come true.
  enum class Match { kNothing, kOrder, kOrderAndSizes };

  /// A step that the host has finished, and the device perhaps not.
  struct PastStep {
    Record record;
    Fence is_over;
  };

  Engine(int64_t budget, std::unique_ptr<Store> store);

  Entry::Advice advise(const Entry& entry) const override;
  bool is_due(const Entry::Advice& advice) const override;

  std::shared_ptr<Storage> load(Ticket& ticket, Stream stream);
  void discard(std::unique_ptr<Ticket> ticket) noexcept;
  void end_turn() noexcept;
  void begin_step();
  void learn_from(const Record& record);
  void note(Act act, const Entry& entry, Moment time);
  void look_ahead();
  bool is_planned() const { return match_ == Match::kOrderAndSizes; }
  bool is_inherited() const;

  const pid_t process_;
  const std::unique_ptr<Store> store_;
  Record record_;
  Order order_;
  Residency residency_;

  std::deque<PastStep> past_;  ///< Those whose times have not been read, from the oldest.
  std::optional<Forecast> forecast_;
  Match match_ = Match::kNothing;
  std::optional<double> write_bandwidth_, read_bandwidth_;
  int64_t steps_ = 0;
  Serial storages_ = 0;
  bool step_is_over_ = true, in_backward_ = false;
  std::optional<int64_t> position_;

  std::mutex mutex_;  ///< Guards only what follows; the rest belongs to whoever has the turn.
  std::condition_variable turn_ended_;
  std::thread::id holder_;
  std::vector<std::unique_ptr<Ticket>> discarded_;
};

}  // namespace tilewright::offload
