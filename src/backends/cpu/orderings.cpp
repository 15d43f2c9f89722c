#include "backends/cpu/orderings.h"

#include <algorithm>

#include "ir/scan.h"
#include "support/text.h"

namespace tilewright::cpu {
namespace {

using ir::Node;
using ir::Op;

std::string running(Writer& out, const Node* scan, size_t component) {
  return cat(out.scalar(scan), "_", component);
}

/// A lambda that takes the earlier vectors and the later ones, and replaces the later.
std::string spell_combine(Writer& out, VectorBody body, const ir::ScanOperands& scan, int lanes) {
  const size_t count = scan.inputs.size();
  std::vector<std::string> names;
  std::vector<std::string> parameters;
  for (size_t i = 0; i < 2 * count; ++i) {
    const Node* input = scan.inputs[i % count];
    names.push_back(out.fresh_name(i < count ? "earlier" : "later"));
    parameters.push_back(cat(value_type(input->dtype, lanes), i < count ? " " : "& ", names[i]));
    body.bind(ir::scan_element(*input->graph, i, input->dtype, scan.captured), names[i]);
  }
  const std::string statements = out.braced([&] {
    std::vector<std::string> results;
    for (Node* value : scan.combined)
      results.push_back(out.declare("auto", "v", body.vector(value)));
    for (size_t i = 0; i < count; ++i) out.line(cat(names[count + i], " = ", results[i], ";"));
  });
  return cat("[&](", join(parameters, ", "), ") __attribute__((always_inline)) ", statements);
}

}  // namespace

ir::Nodes scans_of(const Node* nest) {
  ir::Nodes scans;
  for (const Node* sink : nest->blocks[0].nodes) {
    for (Node* operand : sink->args) {
      ir::walk_uses(operand, Op::Scan, [&](Node* scan) {
        if (!std::ranges::count(scans, scan)) scans.push_back(scan);
      });
    }
  }
  return scans;
}

void declare_scans(Writer& out, const Node* nest, int lanes) {
  for (const Node* scan : scans_of(nest)) {
    out.bind(scan, out.fresh_name("scan"));
    const ir::Nodes inputs = ir::ScanOperands(scan).inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      out.line(cat("Running<", value_type(inputs[i]->dtype, lanes), "> ", running(out, scan, i),
                   " = {};"));
    }
  }
}

std::string spell_scan(Writer& out, VectorBody& body, Node* node, int lanes) {
  if (node->op == Op::Component) {
    body.vector(node->input());
    return running(out, node->input(), node->number()) + ".now";
  }
  const ir::ScanOperands scan(node);
  std::string components;
  for (size_t i = 0; i < scan.inputs.size(); ++i) {
    out.line(cat(running(out, node, i), ".now = ", body.vector(scan.inputs[i]), ";"));
    components += ", " + running(out, node, i);
  }
  const std::string combine = spell_combine(out, body, scan, lanes);
  out.line(cat("scan_vector<", lanes, ">(", out.scalar(scan.captured[0]), " == 0, ", combine,
               components, ");"));
  return running(out, node, 0) + ".now";
}

void write_sort(Writer& out, const Node* sort) {
  Node* keys = sort->input();
  Node* result = sort->operand(ir::Role::Output);
  Node* rows = ir::product(*sort->graph, std::span(keys->shape).first(keys->rank() - 1));
  const ir::Nodes operands = {keys, rows, keys->shape.back(), result, result->shape.back()};
  out.line(cat("if (!sort_rows(worker, ", out.new_slot(), ", ", out.list(operands), ")) return;"));
}

}  // namespace tilewright::cpu
