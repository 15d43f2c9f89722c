#pragma once

#include <any>
#include <unordered_map>

#include "ir/graph.h"
#include "support/stack.h"

namespace tilewright::ir {

/// `compute()`, once for each `node`, each `variant` of the question, and each place that calls
/// this. A recursion over floating nodes that goes through here takes linear time however they are
/// shared and however often it starts, and cannot overflow the stack.
template <class Compute>
auto memoised(const Node* node, int variant, Compute compute) {
  using Answers = std::unordered_map<int64_t, decltype(compute())>;
  static char call_site;  // each lambda has a type of its own
  std::any& memo = node->graph->memos[&call_site];
  Answers& answers = memo.has_value() ? std::any_cast<Answers&>(memo) : memo.emplace<Answers>();
  const int64_t key = int64_t{variant} << 32 | node->id;
  if (const auto known = answers.find(key); known != answers.end()) return known->second;
  const auto answer = stack_is_low() ? on_new_stack(compute) : compute();
  return answers[key] = answer;
}

}  // namespace tilewright::ir
