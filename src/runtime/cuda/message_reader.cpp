#include "runtime/cuda/message_reader.h"

#include <cstring>
#include <functional>
#include <numeric>

#include "ir/printer.h"
#include "support/text.h"

namespace tilewright::cuda {
namespace {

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

int64_t MessageReader::register_kernel(const std::string& name, const Code& code) {
  const std::lock_guard lock(mutex_);
  if (!address_) {
    void* memory = nullptr;
    Address mapped = 0;
    driver().allocate_host(&memory, sizeof(abi::Mailbox), kHostPortable | kHostMapped);
    driver().address_of_host(&mapped, memory, 0);
    rings_ = new (memory) abi::Mailbox();
    address_ = mapped;
  }
  senders_.push_back({name, code});
  return std::ssize(senders_) - 1;
}

std::string MessageReader::take_prints() {
  std::string text;
  // Stop at what the ring held at the start, or a kernel that keeps printing would never let this
  // end.
  for (const int64_t end = read(rings_->prints.reserved); rings_->prints.consumed < end;) {
    const std::optional<RingMessage> message = take(rings_->prints);
    if (!message) break;
    text +=
        printed_line(senders_.at(message->sender).code.sites.at(message->site), message->values);
  }
  if (read(rings_->prints.lost) != 0) {
    write(rings_->prints.lost, 0);
    text += cat("[cuda:", device_, " dropped some lines: print less between calls of ",
                "tw.synchronize()]\n");
  }
  return text;
}

std::string MessageReader::take_fault() {
  const std::optional<RingMessage> message = take(rings_->faults);
  if (!message) return "";
  const Sender& sender = senders_.at(message->sender);
  const ir::Node* check = sender.code.sites.at(message->site);
  std::vector<std::string> shown;
  for (const ir::Node* value : check->values())
    shown.push_back(ir::to_text({message->values.at(shown.size())}, value->dtype));
  return cat(check->where.annotate(ir::fill_in(check, shown)), "\nin an earlier call of ",
             sender.name, " on cuda:", device_);
}

void MessageReader::deliver(runtime::Host& host) {
  if (!address_) return;
  if (!next_length(rings_->faults) && !next_length(rings_->prints) && !read(rings_->prints.lost))
    return;
  std::unique_lock lock(mutex_);
  const std::string text = take_prints();
  const std::string fault = take_fault();
  lock.unlock();
  if (!text.empty()) host.print(text);
  if (!fault.empty()) throw ArgumentError(fault);
}

}  // namespace tilewright::cuda
