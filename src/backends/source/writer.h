#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"

namespace tilewright::source {

/// Writes nested scopes of C++. A floating scalar is written on demand, once, in the outermost
/// scope that has its operands, which takes it out of every loop that it does not depend on.
class Writer {
 public:
  virtual ~Writer() = default;

  void line(const std::string& text) { scopes_.back().text += indent(depth()) + text + "\n"; }

  /// What `fill` writes, in braces. Scalars that it needs may go to the open scopes meanwhile.
  std::string braced(const std::function<void()>& fill);
  void block(const std::string& header, const std::function<void()>& fill);

  /// A scope in which memory does not change, so that Read nodes may be shared.
  void reading(const std::string& header, const std::function<void()>& fill);

  std::string fresh_name(std::string_view prefix);

  /// Declares a constant in the innermost scope, and returns its name.
  std::string declare(const std::string& type, std::string_view prefix, const std::string& value);

  /// Until the innermost scope ends, `node` is called `name`.
  void bind(const ir::Node* node, const std::string& name) { scopes_.back().names[node] = name; }

  /// A name or a literal for a scalar, or for the first element of a tensor or buffer.
  std::string scalar(const ir::Node* node) { return place(node).name; }

  std::string list(ir::NodeSpan nodes);
  std::string address(const ir::Node* access);

  /// "if (condition) ", or nothing if that always holds.
  std::string guard(const ir::Node* condition);

  // Statements that every back end writes alike.

  void let(const ir::Node* node);
  void loop(const std::string& pragma, const ir::Node* index, const std::function<void()>& fill);
  void branch(const ir::Node* node, const std::function<void(const ir::Block&)>& fill);

  /// Declares the indices of a parallel loop, whose iterations `task` numbers in row-major order.
  /// They are divided in the unsigned `type`.
  void bind_indices(const ir::Node* loop, const std::string& task, const std::string& type = "u64");

  /// A Matrix as its data, row stride and column stride.
  std::string matrix(const ir::Node* matrix);

  /// The matrices of a MatMul, each in braces, and then m, n and k.
  std::string matrices(const ir::Node* product);

  /// The number by which the runtime knows a Check or a Print.
  int site(const ir::Node* node);
  std::vector<const ir::Node*> sites;

 protected:
  /// Whether `node` comes ready made from outside, so that its operands are not needed.
  virtual bool is_given(const ir::Node*) const { return false; }

  /// Whether an int64 in this range is better computed in 32 bits.
  virtual bool is_narrow(ir::Range) const { return false; }

  /// A back end adds how it reaches the arguments.
  virtual std::string expression(const ir::Node* node, const std::vector<std::string>& operands);

 private:
  struct Scope {
    std::string text;
    std::unordered_map<const ir::Node*, std::string> names;
  };
  struct Placed {
    std::string name;
    int depth;
  };

  int depth() const { return static_cast<int>(scopes_.size()) - 1; }
  static std::string indent(int depth);
  Placed place(const ir::Node* node);

  std::vector<Scope> scopes_;
  std::unordered_map<const ir::Node*, int> site_numbers_;
  int read_depth_ = 0;
  int names_ = 0;
};

}  // namespace tilewright::source
