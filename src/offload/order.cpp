#include "offload/order.h"

#include <algorithm>

namespace tilewright::offload {
namespace {

/// A forward that has waited through this many others will probably never have a backward.
constexpr size_t kMostOutstanding = 256;

bool is_outstanding(const std::weak_ptr<Forward>& weak) {
  const std::shared_ptr<Forward> forward = weak.lock();
  return forward && !forward->awaited.empty() && !forward->last_loaded;
}

/// The ticket of `entry` that `forward` will redeem first, if any.
const Ticket* next_ticket(const Entry& entry, const Forward& forward) {
  if (forward.awaited.empty()) return nullptr;
  auto above = entry.tickets.upper_bound(forward.awaited.rbegin()->first);
  while (above != entry.tickets.begin() && (--above)->first >= forward.first_ticket) {
    if (forward.awaited.contains(above->first)) return above->second;
  }
  return nullptr;
}

}  // namespace

void Order::begin_forward(std::optional<Appointment> appointment) {
  const int64_t turn = appointment ? appointment->needed_at : --front_;
  current_ = std::make_shared<Forward>(Forward{turn, appointment, tickets_ + 1});
  if (recent_.size() == kMostOutstanding) recent_.erase(recent_.begin());
  recent_.push_back(current_);
}

bool Order::awaits_backward() const { return std::ranges::any_of(recent_, is_outstanding); }

std::unique_ptr<Ticket> Order::issue(Entry& entry) {
  auto ticket = std::make_unique<Ticket>(Ticket{&entry, current_, ++tickets_});
  current_->awaited[ticket->number] = ticket.get();
  entry.tickets[ticket->number] = ticket.get();
  return ticket;
}

void Order::withdraw(Ticket& ticket) {
  ticket.forward->awaited.erase(ticket.number);
  ticket.forward->spent.erase(ticket.number);
  ticket.entry->tickets.erase(ticket.number);
}

std::vector<Entry*> Order::redeem(Ticket& ticket) {
  Forward& forward = *ticket.forward;
  std::vector<Entry*> changed;
  const auto pass = [&](auto& from, auto first, auto last, auto& to) {
    while (first != last) {
      changed.push_back(first->second->entry);
      to.insert(from.extract(first++));
    }
  };
  auto& [turn, appointment, first_ticket, awaited, spent, last_loaded] = forward;
  if (!appointment && turn != front_) {
    turn = --front_;
    for (const auto& [number, other] : awaited) changed.push_back(other->entry);
  }
  if (last_loaded && ticket.number < *last_loaded) {
    // A new node has begun, so what was saved after the one before is on a dead branch.
    pass(awaited, awaited.upper_bound(*last_loaded), awaited.end(), spent);
  }
  if (spent.contains(ticket.number)) {
    // Backward is running again, over a graph that was retained.
    pass(spent, spent.begin(), spent.lower_bound(ticket.number), awaited);
  }
  spent.insert(awaited.extract(ticket.number));
  last_loaded = ticket.number;
  return changed;
}

Entry::Advice Order::advise(const Entry& entry) {
  Entry::Advice advice;
  // One turn for each forward, since a recurrence may save a storage at each of its many steps.
  for (auto later = entry.tickets.end(); later != entry.tickets.begin();) {
    const Forward& forward = *std::prev(later)->second->forward;
    later = entry.tickets.lower_bound(forward.first_ticket);
    const Ticket* const ticket = next_ticket(entry, forward);
    if (!ticket) continue;
    const Need need = {forward.turn, -ticket->number};
    if (need >= advice.need) continue;
    advice = {need};
    if (const auto& appointment = forward.appointment) {
      advice.leave = appointment->reload_at.has_value();
      advice.scheduled = true;
      advice.reload = appointment->reload_at.value_or(appointment->needed_at - 1);
    }
  }
  return advice;
}

}  // namespace tilewright::offload
