// PyTorch's grammar for one action.

#include <algorithm>
#include <array>
#include <charconv>

#include "pipeline/decode.h"
#include "pipeline/plan.h"
#include "support/text.h"

namespace tilewright::pipeline {
namespace {

// In the order of `Kind`. Saved files contain these spellings, so they must never change.
constexpr std::array<std::string_view, kActionKinds> kKindTexts = {
    "F", "I", "W", "B",
    // Transfers, and then offloads.
    "SEND_F", "RECV_F", "SEND_B", "RECV_B", "OFFLOAD", "WAIT_OFFLOAD", "RELOAD",
    // PyTorch's bookkeeping.
    "WAIT_SEND_F", "WAIT_SEND_B", "UNSHARD", "RESHARD", "REDUCE_GRAD", "WAIT_REDUCE_GRAD"};

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'A' && c <= 'Z') || (c >= 'a' && c <= 'z') || c == '_'; }

/// Removes the leading characters that pass `test` from `text`, and the spaces after them.
std::string_view take(std::string_view& text, bool (*test)(char)) {
  const size_t size = std::ranges::find_if_not(text, test) - text.begin();
  const std::string_view taken = text.substr(0, size);
  text = trimmed(text.substr(size));
  return taken;
}

}  // namespace

Action Action::parse(std::string_view cell) {
  const auto refuse = [&](const auto&... cause) {
    return ScheduleError(cat(excerpt(cell), " ", cause...));
  };
  const auto number = [&](std::string_view digits, std::string_view what, int count) {
    int value = count;
    std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (value >= count) throw refuse("has a ", what, " past the limit of ", count - 1);
    return value;
  };

  std::string_view rest = trimmed(cell);
  const std::string_view stage = take(rest, is_digit);
  const std::string word = upper_case(take(rest, is_letter));
  const std::string_view microbatch = take(rest, is_digit);
  if (stage.empty() || word.empty()) {
    throw refuse("is not an action; one is a stage, a kind and a microbatch, as in 0F3");
  }
  const auto known = std::ranges::find(kKindTexts, word);
  if (known == kKindTexts.end()) {
    throw refuse("has an unknown kind; the kinds are ", join(kKindTexts, ", "));
  }
  const auto kind = static_cast<Kind>(known - kKindTexts.begin());
  const bool numbered = kind < Kind::Unshard;
  if (numbered && microbatch.empty()) throw refuse("needs a microbatch after ", word);
  if (!numbered && !microbatch.empty()) throw refuse("has a microbatch, but ", word, " takes none");
  if (!rest.empty()) throw refuse("has ", excerpt(rest), " after the action; a cell holds one");
  return act(number(stage, "stage", kMaxStages), kind,
             numbered ? number(microbatch, "microbatch", kMaxPasses) : -1);
}

std::string_view Action::kind_text() const { return kKindTexts.at(static_cast<size_t>(kind)); }

std::string Action::text() const {
  std::string text = std::to_string(stage).append(kind_text());
  return microbatch < 0 ? text : text + std::to_string(microbatch);
}

}  // namespace tilewright::pipeline
