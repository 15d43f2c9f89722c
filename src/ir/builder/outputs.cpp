#include "ir/builder/outputs.h"

#include <algorithm>
#include <utility>

#include "ir/builder/typing.h"
#include "ir/printer.h"

namespace tilewright::ir {
namespace {

constexpr std::string_view kUnnamed = "output";

std::string unused_name(const Graph& graph, const std::string& stem) {
  std::string name = stem;
  for (int number = 2; std::ranges::count(graph.parameters, name, &Parameter::name) > 0; ++number)
    name = cat(stem, "_", number);
  return name;
}

int input_shaped_like(const Nodes& shape) {
  Graph& graph = builder().graph;
  for (int i = 0; i < graph.inputs(); ++i) {
    if (graph.parameters[i].kind == Parameter::Kind::Tensor &&
        builder().valid_extents(graph.parameter(Op::Tensor, i)) == shape)
      return i;
  }
  return -1;
}

bool is_output(const Node* memory) {
  return memory->op == Op::Tensor && memory->graph->output_at(memory->parameter());
}

}  // namespace

void name_output(const Tensor& tensor, const std::string& name, bool replace) {
  const Node* node = Access::peek(tensor);
  if (!is_output(node)) return;
  std::string& own = node->graph->parameters[node->parameter()].name;
  if (own == name || !(replace || own.starts_with(kUnnamed))) return;
  Graph& graph = *node->graph;
  const std::string unused = unused_name(graph, name);
  const auto holder = std::ranges::find(graph.parameters, name, &Parameter::name);
  const bool takes_it = replace && holder >= graph.parameters.begin() + graph.inputs() &&
                        holder != graph.parameters.end();
  own = takes_it ? std::exchange(holder->name, unused) : unused;
}

void return_outputs(const std::vector<std::optional<Tensor>>& tensors, bool as_tuple) {
  Builder& in = builder();
  in.graph.returns_tuple = as_tuple;
  for (const std::optional<Tensor>& tensor : tensors) {
    const Node* node = tensor ? node_of(*tensor) : nullptr;
    if (node && !is_output(node)) {
      in.fail("a kernel returns only tensors that it made with tw.output, not ", describe(node));
    }
    if (node && std::ranges::count(in.graph.results, node->parameter()) > 0)
      in.fail(describe(node), " is returned twice");
    in.graph.results.push_back(node ? node->parameter() : -1);
  }
}

void require_shape(Node* tensor, const Nodes& shape) {
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    Node* actual = builder().graph.along_axis(Op::Dim, tensor, axis);
    check(compute(Op::Eq, {actual, shape[axis]}),
          Message() << cat("axis ", axis, " of ", parameter_of(tensor).name, " has size ") << actual
                    << ", but must have " << shape[axis]);
  }
}

void require_shapes(int list, int like) {
  Graph& graph = builder().graph;
  Node* count = graph.parameter(Op::Count, like);
  Node* actual = graph.parameter(Op::Count, list);
  check(compute(Op::Eq, {actual, count}), Message() << graph.parameters[list].name << " has "
                                                    << actual << " tensors, but needs " << count);
  const auto check_member = [&](const Tile& position) {
    require_shape(graph.parameter(Op::Tensor, list, node_of(position)),
                  extents(graph.parameter(Op::Tensor, like, node_of(position))));
  };
  range(weak(count), check_member, builder().where);
}

}  // namespace tilewright::ir

namespace tilewright {

Tensor output(const Shape& shape, DType dtype, const std::string& name) {
  ir::Builder& in = ir::builder();
  if (in.owner()) {
    in.fail(
        "tw.output must stand outside every loop and run-time branch; for a tile that changes, "
        "use tw.zeros");
  }
  ir::Nodes sizes = ir::extents_of(shape);
  for (ir::Node*& size : sizes) {
    size = in.resolve(size);
    if (size->uniform) continue;
    in.fail("the shape of an output must follow from shapes and integer arguments, but ",
            ir::describe(size), " is known only while the kernel runs");
  }
  const int position = in.graph.add_output(
      {ir::unused_name(in.graph, name.empty() ? std::string(ir::kUnnamed) : name),
       ir::Parameter::Kind::Tensor, dtype, static_cast<int>(sizes.size())},
      {sizes, ir::input_shaped_like(sizes)});
  return ir::Access::wrap<Tensor>(in.graph.parameter(ir::Op::Tensor, position));
}

}  // namespace tilewright
