#pragma once

// Guessing the order of backward, for a step that has not been seen before.

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "offload/entry.h"

namespace tilewright::offload {

/// Where a pipeline's schedule puts the backward of one forward.
struct Appointment {
  int64_t needed_at;
  std::optional<int64_t> reload_at;  ///< If set, its storages leave even when there is room.
};

/// One forward pass, whose backward will want its tickets from the last to the first.
struct Forward {
  int64_t turn;
  std::optional<Appointment> appointment;
  int64_t first_ticket;  ///< Its tickets are numbered consecutively from this.
  std::map<int64_t, Ticket*> awaited = {}, spent = {};  ///< By number.
  std::optional<int64_t> last_loaded = {};
};

/// One save of a storage.
struct Ticket {
  Entry* entry;
  std::shared_ptr<Forward> forward;
  int64_t number;
};

/// Expects the forward whose backward is running first, and then the others from the newest to the
/// oldest, unless they have appointments.
class Order {
 public:
  void begin_forward(std::optional<Appointment> appointment);

  /// Whether a recent forward is alive, and its backward has not begun.
  bool awaits_backward() const;

  std::unique_ptr<Ticket> issue(Entry& entry);
  static void withdraw(Ticket& ticket);

  /// Notes a load. Returns the entries whose needs it has changed.
  std::vector<Entry*> redeem(Ticket& ticket);

  /// The guess for `entry`, from the ticket that will be redeemed first.
  static Entry::Advice advise(const Entry& entry);

 private:
  std::shared_ptr<Forward> current_;
  std::vector<std::weak_ptr<Forward>> recent_;
  int64_t front_ = 0;  ///< The earliest turn that has been given out.
  int64_t tickets_ = 0;
};

}  // namespace tilewright::offload
