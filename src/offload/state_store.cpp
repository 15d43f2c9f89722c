#include "offload/state_store.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <numeric>

#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

/// A part is large enough to make the cost of a call small, unless there is no room for that.
constexpr int64_t kLargestPart = int64_t{32} << 20;

/// One part is updated while one is read and two are written.
constexpr int64_t kPartsInFlight = 4;

/// Left free for what the gauge has not seen yet.
constexpr int64_t kStateMargin = int64_t{8} << 20;

}  // namespace

StepParts divide_step(std::span<const ParameterCost> parameters, int64_t room, int64_t allowance) {
  const int64_t part = std::clamp<int64_t>(room / (2 * kPartsInFlight), 1, kLargestPart);
  StepParts parts{{}, std::vector<bool>(parameters.size())};
  int64_t bytes = 0, workspace = 0, all_state = 0;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const int64_t more = parameters[index].state + parameters[index].workspace;
    if (bytes > 0 && bytes + more > part) {
      parts.ends.push_back(index);
      bytes = 0;
    }
    bytes += more;
    workspace = std::max(workspace, parameters[index].workspace);
    all_state += parameters[index].state;
  }
  parts.ends.push_back(parameters.size());

  // The largest come first: each that stays lessens the room that the moving ones need.
  std::vector<size_t> order(parameters.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return parameters[i].state; });
  const bool all_stay = all_state <= std::min(allowance, room - workspace - part - kStateMargin);
  int64_t kept = 0, reserved = workspace;
  for (const size_t index : order) {
    const ParameterCost& cost = parameters[index];
    const int64_t usable = std::min(allowance, room - reserved - kPartsInFlight * part);
    parts.stays[index] = all_stay || kept + cost.state <= usable;
    if (parts.stays[index]) {
      kept += cost.state;
    } else {
      reserved = std::max(reserved, cost.state + cost.workspace);
    }
  }
  return parts;
}

StateStore::Item::Item(std::shared_ptr<StateStore> owner, std::shared_ptr<Storage> storage)
    : owner_(std::move(owner)),
      bytes_(std::ssize(storage->bytes())),
      storage_(std::move(storage)) {}

StateStore::Item::~Item() {
  std::erase(owner_->writing_, this);
  if (!storage_) owner_->bytes_moved_ -= bytes_;
  // A forked child does not have the thread that a transfer would wait for.
  if (getpid() != owner_->process_) [[maybe_unused]]
    const StoredCopy* leaked = copy_.release();
}

std::shared_ptr<StateStore> StateStore::create(int64_t cap, std::shared_ptr<MemoryGauge> gauge,
                                               std::unique_ptr<Store> store) {
  return {new StateStore(cap, std::move(gauge), std::move(store)), [](StateStore* state) {
            if (getpid() == state->process_) delete state;
          }};
}

StateStore::StateStore(int64_t cap, std::shared_ptr<MemoryGauge> gauge,
                       std::unique_ptr<Store> store)
    : process_(getpid()), cap_(cap), gauge_(std::move(gauge)), store_(std::move(store)) {}

void StateStore::move_out(Item& item, Stream stream) {
  if (item.copy_ || item.storage_->shared()) return;
  try {
    item.copy_ = store_->write(item.storage_->bytes(), stream);
    writing_.push_back(&item);
  } catch (const Error& error) {
    note_failure(error.what());
  }
}

void StateStore::note_failure(const std::string& reason) {
  if (!std::exchange(has_warned_, true)) warning_ = reason;
}

void StateStore::await(Item& item, Stream stream) {
  const auto began = std::chrono::steady_clock::now();
  item.copy_->finish(stream);
  wait_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

void StateStore::finish_oldest_write(Stream stream) {
  Item& item = *writing_.front();
  writing_.pop_front();
  try {
    await(item, stream);
  } catch (const Error& error) {
    item.copy_.reset();
    return note_failure(error.what());
  }
  bytes_moved_ += item.bytes_;
  has_freed_ = true;
  item.storage_.reset();
}

bool StateStore::make_room(int64_t bytes, bool may_wait, Stream stream) {
  while (!writing_.empty() && writing_.front()->copy_->done()) finish_oldest_write(stream);
  while (gauge_->usage() + bytes + kStateMargin > cap_) {
    if (std::exchange(has_freed_, false)) {
      gauge_->trim();
    } else if (may_wait && !writing_.empty()) {
      finish_oldest_write(stream);
    } else {
      return false;
    }
  }
  return true;
}

void StateStore::start_read(Item& item, Stream stream) {
  if (item.storage_) return;
  item.storage_ = item.copy_->read(stream);
  item.is_reading_ = true;
  bytes_moved_ -= item.bytes_;
}

void StateStore::prefetch(Items needed, int64_t workspace, Items upcoming, Stream stream) {
  const auto absent_bytes = [](Items items) {
    int64_t bytes = 0;
    for (const std::shared_ptr<Item>& item : items) bytes += item->storage_ ? 0 : item->bytes_;
    return bytes;
  };
  has_freed_ = true;  // the previous part's workspace
  make_room(absent_bytes(needed) + workspace, true, stream);
  for (const std::shared_ptr<Item>& item : needed) start_read(*item, stream);
  if (!make_room(absent_bytes(upcoming) + workspace, false, stream)) return;
  for (const std::shared_ptr<Item>& item : upcoming) start_read(*item, stream);
}

std::shared_ptr<Storage> StateStore::get(Item& item, Stream stream) {
  if (getpid() != process_) throw Error("optimizer state that has moved is lost to a forked child");
  if (std::erase(writing_, &item) > 0) item.copy_.reset();
  start_read(item, stream);
  if (!std::exchange(item.is_reading_, false)) return item.storage_;
  try {
    await(item, stream);
  } catch (const Error&) {
    item.storage_.reset();
    bytes_moved_ += item.bytes_;
    throw;
  }
  return item.storage_;
}

void StateStore::flush(Stream stream) {
  while (!writing_.empty()) finish_oldest_write(stream);
  store_->stop_threads();
  if (std::exchange(has_freed_, false)) gauge_->trim();
}

}  // namespace tilewright::offload
