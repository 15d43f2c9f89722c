// The workspace holds the table, the saved scalars and the persistent buffers, and then the spills
// of whichever stage is running.

#include <algorithm>

#include "backends/cuda/codegen.h"
#include "backends/cuda/launch_spec.h"
#include "support/text.h"

namespace tilewright::cuda {
namespace {

using Kind = LaunchSpec::Input::Kind;

// With more shared memory than this, fewer than two blocks would fit on a multiprocessor of an
// H100.
constexpr int64_t kSharedForSpillable = 100 << 10;
constexpr int64_t kSpillBudget = 256 << 20;
constexpr int64_t kThreadsPerMultiprocessor = 1024;
// The bound of a tile may be far above its size. A buffer gets at most this, or the size of the
// largest argument.
constexpr int64_t kMostGuessedElements = 1 << 26;
constexpr int64_t kMostElements = int64_t{1} << 48;

int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

void append_list(std::vector<int64_t>& table, std::span<const TensorView> list) {
  table.push_back(std::ssize(list));
  for (const TensorView& view : list) {
    table.push_back(reinterpret_cast<intptr_t>(view.data));
    table.insert(table.end(), view.shape, view.shape + view.rank);
    table.insert(table.end(), view.strides, view.strides + view.rank);
  }
}

class Sizes {
 public:
  Sizes(const LaunchSpec& spec, std::span<const Argument> arguments) : values(spec.values.size()) {
    int64_t longest = 1024;
    for (const Argument& argument : arguments) {
      for (const TensorView& view : ir::tensors_of(argument)) {
        for (int axis = 0; axis < view.rank; ++axis) longest = std::max(longest, view.shape[axis]);
        most_guessed_ = std::max(most_guessed_, view.size());
      }
    }
    spec.values.evaluate(arguments, values.data(), longest);
  }

  int64_t elements_of(const LaunchSpec::Allocation& allocation) const {
    double elements = 1;
    for (const int extent : allocation.extents)
      elements *= std::max<double>(values[extent].integer, 0);
    const int64_t most = allocation.exact ? kMostElements : std::min(most_guessed_, kMostElements);
    return static_cast<int64_t>(std::min<double>(elements, most));
  }

  std::vector<ir::Scalar> values;

 private:
  int64_t most_guessed_ = kMostGuessedElements;
};

[[noreturn]] void refuse_staging(const LaunchSpec::Allocation& last, int64_t needed,
                                 int64_t available) {
  throw ArgumentError(last.buffer->where.annotate(
      cat("scratch and queues need ", needed,
          " bytes of shared memory up to here, but a block of this GPU has ", available,
          "; use smaller tiles or shallower queues")));
}

}  // namespace

Plan::Plan(const Code& code, std::span<const Argument> arguments, const Limits& limits)
    : words_(code.spec->words), upload_entry_(static_cast<int>(code.spec->launches.size())) {
  const LaunchSpec& spec = *code.spec;
  const Sizes sizes(spec, arguments);
  table_.resize(std::max(spec.words - abi::kMostWords, 0));
  for (const LaunchSpec::Input& input : spec.inputs) {
    const auto tensors = [&] { return ir::tensors_of(arguments[input.parameter]); };
    int64_t& word = words_[input.word];
    switch (input.kind) {
      case Kind::Value: word = sizes.values[input.index].integer; break;
      case Kind::Data: word = reinterpret_cast<intptr_t>(tensors()[0].data); break;
      case Kind::Stride: word = tensors()[0].strides[input.index]; break;
      case Kind::List: word = std::ssize(table_); append_list(table_, tensors());
    }
  }

  // Puts a buffer at `end`, and moves that past it.
  const auto allocate = [&](const LaunchSpec::Allocation& allocation, int64_t& end) {
    words_[allocation.offset_word] = end;
    words_[allocation.capacity_word] = sizes.elements_of(allocation);
    end += round_up(
        std::max<int64_t>(words_[allocation.capacity_word], 1) * size_of(allocation.buffer->dtype),
        16);
  };
  if (spec.saved_values > 0) words_[spec.saved_word] = std::ssize(table_) * 8;
  int64_t persistent = round_up((std::ssize(table_) + spec.saved_values) * 8, 256);
  for (const LaunchSpec::Allocation& allocation : spec.persistent) allocate(allocation, persistent);
  workspace_bytes_ = persistent;

  for (int entry = 0; entry < upload_entry_; ++entry) {
    const LaunchSpec::Launch& stage = spec.launches[entry];
    const int64_t enough_blocks =
        limits.multiprocessors * kThreadsPerMultiprocessor / stage.threads;
    int64_t blocks = stage.tasks < 0
                         ? enough_blocks
                         : std::min<int64_t>(sizes.values[stage.tasks].integer, INT32_MAX);
    if (blocks <= 0) continue;
    int64_t shared = stage.shared_bytes;
    for (const LaunchSpec::Allocation& allocation : stage.allocations) {
      if (allocation.space != MemorySpace::Staged) continue;
      allocate(allocation, shared);
      if (shared > limits.shared_bytes) refuse_staging(allocation, shared, limits.shared_bytes);
    }
    int64_t spilled_end = persistent;
    std::vector<int> stride_words;
    for (const LaunchSpec::Allocation& allocation : stage.allocations) {
      if (allocation.space == MemorySpace::Staged) continue;
      int64_t end = shared;
      allocate(allocation, end);
      if (end <= std::min(limits.shared_bytes, kSharedForSpillable)) {
        shared = end;
      } else {
        allocate(allocation, spilled_end);
        stride_words.push_back(allocation.stride_word);
      }
    }
    if (const int64_t each = spilled_end - persistent; each > 0) {
      for (const int word : stride_words) words_[word] = each;
      blocks = std::clamp<int64_t>(kSpillBudget / each, 1, std::min(blocks, enough_blocks));
      workspace_bytes_ = std::max(workspace_bytes_, persistent + blocks * each);
    }
    stages_.insert(stages_.end(), stage.runs, {entry, blocks, stage.threads, shared, {}});
  }
  if (stages_.empty()) workspace_bytes_ = 0;
}

std::vector<Launch> Plan::launches(uint64_t workspace, uint64_t mailbox, int64_t sender) && {
  if (stages_.empty()) return {};
  words_[abi::kWorkspace] = static_cast<int64_t>(workspace);
  words_[abi::kMailbox] = static_cast<int64_t>(mailbox);
  words_[abi::kSender] = sender;
  if (std::ssize(words_) > abi::kMostWords) {
    std::copy(words_.begin() + abi::kMostWords, words_.end(), table_.begin());
    words_.resize(abi::kMostWords);
  }
  // The table travels in launch parameters, since a copy would synchronise or outlive the call.
  std::vector<Launch> launches;
  constexpr int64_t kPayload = abi::kMostWords - 2;
  for (int64_t first = 0; first < std::ssize(table_); first += kPayload) {
    const int64_t count = std::min(kPayload, std::ssize(table_) - first);
    std::vector<int64_t> words(abi::kMostWords);
    words[0] = words_[abi::kWorkspace] + first * 8;
    words[1] = count;
    std::copy_n(table_.begin() + first, count, words.begin() + 2);
    launches.push_back({upload_entry_, 1, abi::kThreads, 0, std::move(words)});
  }
  for (Launch& stage : stages_) {
    stage.words = words_;
    stage.words[abi::kSecondRun] = !launches.empty() && launches.back().entry == stage.entry;
    launches.push_back(std::move(stage));
  }
  return launches;
}

}  // namespace tilewright::cuda
