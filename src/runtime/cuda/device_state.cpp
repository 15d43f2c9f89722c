#include "runtime/cuda/device_state.h"

#include <unistd.h>

#include <numeric>

#include "ir/printer.h"
#include "support/append_only_list.h"
#include "support/text.h"

namespace tilewright::cuda {
namespace {

AppendOnlyList<DeviceState>& device_states() {
  static auto& all = *new AppendOnlyList<DeviceState>;
  return all;
}

// The GPU may be writing while the host reads.
int64_t read(const abi::i64& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
void write(abi::i64& word, int64_t value) { __atomic_store_n(&word, value, __ATOMIC_RELEASE); }

struct RingMessage {
  int64_t sender;
  int64_t site;
  std::vector<int64_t> values;
};

template <class Ring>
int64_t next_length(const Ring& ring) {
  return read(ring.words[read(ring.consumed) % Ring::kCapacity]);
}

template <class Ring>
std::optional<RingMessage> take(Ring& ring) {
  const int64_t length = next_length(ring);
  if (length == 0) return std::nullopt;
  if (length < Ring::kHeader || length > Ring::kCapacity)
    throw InternalError(cat("a GPU sent a message of ", length, " words"));
  std::vector<int64_t> words;
  for (int64_t i = ring.consumed; i < ring.consumed + length; ++i) {
    words.push_back(ring.words[i % Ring::kCapacity]);
    write(ring.words[i % Ring::kCapacity], 0);
  }
  write(ring.consumed, ring.consumed + length);
  return RingMessage{words[1], words[2], {words.begin() + Ring::kHeader, words.end()}};
}

std::string printed_line(const ir::Node* print, std::span<const int64_t> values) {
  std::vector<std::string> shown;
  for (const ir::Node* operand : print->values()) {
    const auto shape = values.first(operand->rank());
    const auto elements = values.subspan(shape.size());
    shown.push_back(
        ir::tile_text(shape, operand->dtype, [&](int64_t i) { return ir::Scalar{elements[i]}; }));
    values = elements.subspan(
        std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
  }
  return ir::fill_in(print, shown) + "\n";
}

}  // namespace

DeviceState::DeviceState(int device) : gpu(Gpu::at(device)), process_(getpid()) {}

DeviceState& DeviceState::on(int device) {
  DeviceState* known =
      device_states().find([&](const DeviceState& s) { return s.gpu.index == device; });
  return known ? *known : device_states().emplace(device);
}

void DeviceState::synchronize_all(runtime::Host& host) {
  device_states().find([&](DeviceState& state) {
    if (state.process_ == getpid()) state.synchronize(host);
    return false;
  });
}

bool DeviceState::any_kernel_can_report() {
  return device_states().find([](const DeviceState& state) {
    return state.process_ == getpid() && state.mailbox_address();
  });
}

void DeviceState::synchronize(runtime::Host& host) {
  const OnGpu on_gpu(gpu);
  driver().synchronize_context();
  deliver_messages(host);
}

// The device's default pool releases its memory at each synchronisation, which makes the next
// allocation slow.
Pool DeviceState::pool() {
  if (Pool made = pool_) return made;
  const RelaxedCaptureMode relaxed;
  const PoolProperties properties = {.device = gpu.index};
  uint64_t kept_bytes = 256 << 20;
  Pool made = nullptr;
  driver().create_pool(&made, &properties);
  driver().set_pool_attribute(made, kReleaseThreshold, &kept_bytes);
  return pool_ = made;
}

int64_t DeviceState::register_sender(const std::string& name, const Code& code) {
  const std::lock_guard lock(mutex_);
  if (!mailbox_address_) {
    void* memory = nullptr;
    Address mapped = 0;
    driver().allocate_host(&memory, sizeof(abi::Mailbox), kHostPortable | kHostMapped);
    driver().address_of_host(&mapped, memory, 0);
    mailbox_ = new (memory) abi::Mailbox();
    mailbox_address_ = mapped;
  }
  senders_.push_back({name, code});
  return std::ssize(senders_) - 1;
}

std::string DeviceState::take_prints() {
  std::string text;
  // Stop at what the ring held at the start, since a kernel may never stop printing.
  for (const int64_t end = read(mailbox_->prints.reserved); mailbox_->prints.consumed < end;) {
    const std::optional<RingMessage> message = take(mailbox_->prints);
    if (!message) break;
    text +=
        printed_line(senders_.at(message->sender).code.sites.at(message->site), message->values);
  }
  if (read(mailbox_->prints.lost) != 0) {
    write(mailbox_->prints.lost, 0);
    text += cat("[cuda:", gpu.index, " dropped some lines: print less between calls of ",
                "tw.synchronize()]\n");
  }
  return text;
}

std::string DeviceState::take_fault() {
  const std::optional<RingMessage> message = take(mailbox_->faults);
  if (!message) return "";
  const Sender& sender = senders_.at(message->sender);
  const ir::Node* check = sender.code.sites.at(message->site);
  const auto value = [&](size_t i) { return ir::Scalar{message->values.at(i)}; };
  return cat(runtime::check_message(check, value), "\nin an earlier call of ", sender.name,
             " on cuda:", gpu.index);
}

void DeviceState::deliver_messages(runtime::Host& host) {
  if (!mailbox_address_) return;
  if (!next_length(mailbox_->faults) && !next_length(mailbox_->prints) &&
      !read(mailbox_->prints.lost))
    return;
  std::unique_lock lock(mutex_);
  const std::string text = take_prints();
  const std::string fault = take_fault();
  lock.unlock();
  if (!text.empty()) host.print(text);
  if (!fault.empty()) throw ArgumentError(fault);
}

Workspace::Workspace(int64_t bytes, DeviceState& state, Stream stream) : stream_(stream) {
  if (bytes == 0) return;
  const Status status = driver().allocate.unchecked(&address, bytes, state.pool(), stream);
  if (status == kOutOfMemory) {
    throw Error(cat("there is not enough memory on cuda:", state.gpu.index, " for ", bytes,
                    " bytes of workspace; free some, as torch.cuda.empty_cache() does, or work "
                    "through large tiles with tw.steps"));
  }
  driver().allocate.check(status);
}

Workspace::~Workspace() {
  if (address) driver().free.unchecked(address, stream_);
}

}  // namespace tilewright::cuda
