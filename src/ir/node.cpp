#include "ir/node.h"

#include "support/text.h"

namespace tilewright::ir {

NodeSpan Node::operands(Role role) const {
  const Signature& signature = info(op).operands;
  // At most one role is variadic, and it has the operands that the others leave.
  const size_t spare = args.size() - std::min(args.size(), signature.required());
  size_t first = 0;
  for (const OperandInfo& operand : signature) {
    const size_t count = operand.variadic ? spare : 1;
    if (operand.role == role && first + count <= args.size()) return {args.data() + first, count};
    first += count;
  }
  return {};
}

size_t Node::position_of(Role role) const {
  const NodeSpan found = operands(role);
  if (found.size() != 1)
    throw InternalError(cat("a '", name_of(op), "' was asked for an operand that it lacks"));
  return found.data() - args.data();
}

void Node::prepend(Role role, Node* value) {
  args.insert(args.begin() + (operands(role).data() - args.data()), value);
}

Update Node::update() const {
  if (const auto* access = find<attr::MemoryAccess>()) return access->update;
  return find<attr::Write>() ? get<attr::Write>().update : Update::Assign;
}

bool Node::is_copy() const {
  const auto* access = find<attr::MemoryAccess>();
  return access ? access->async : find<attr::AsyncCopy>() != nullptr;
}

bool Node::is_fatal() const { return op == Op::Check && get<attr::Message>().fatal; }

}  // namespace tilewright::ir
