#pragma once

#include <any>
#include <unordered_map>

#include "ir/graph.h"
#include "support/stack.h"

namespace tilewright::ir {

/// Returns `compute()`, cached in the graph by call site, `node` and `variant`, which stands for
/// any other input. A recursion over floating nodes that is memoised takes linear time in all,
/// however the nodes are shared, and cannot overflow the stack.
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
