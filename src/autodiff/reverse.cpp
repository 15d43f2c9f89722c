#include "autodiff/reverse.h"

#include <algorithm>

#include "autodiff/finish.h"
#include "autodiff/sweep.h"
#include "ir/builder/outputs.h"
#include "ir/builder/typing.h"
#include "ir/limits.h"
#include "passes/outputs.h"
#include "support/stack.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;

/// Declares the backward's gradients, and starts those of the forward's outputs.
class Gradients {
 public:
  Gradients(const Forward& forward, Replay& replay)
      : forward_(forward), source_(forward.graph()), replay_(replay), graph_(builder().graph) {}

  void add_result(int input) {
    const DType dtype = source_.parameters[input].dtype;
    const int position = graph_.results.emplace_back(declare(input, dtype));
    if (!is_half(dtype)) {
      tensors[input] = {position};
      return;
    }
    tensors[input] = {declare(input, DType::Float32), true};
    narrowed.emplace_back(tensors[input].position, position);
  }

  /// `given` is the position of the caller's gradient for it, if there is one.
  void add_output(int output, std::optional<int> given) {
    Node* tensor = source_.parameter(Op::Tensor, output);
    if (!forward_.is_active(tensor)) return;
    if (given && !forward_.updates_gradient(tensor, nullptr)) {
      tensors[output] = {*given};
      return;
    }
    // The caller's gradient must not change.
    const int own = declare(output, arithmetic_type(tensor->dtype));
    tensors[output] = {own};
    if (!given) return;
    passes::for_each_part(own, [&](Node* member, const Indices& index) {
      store(Access::wrap<Tensor>(graph_.parameter(Op::Tensor, own, member)), index,
            load(Access::wrap<Tensor>(graph_.parameter(Op::Tensor, *given, member)), index));
    });
  }

  std::unordered_map<int, TensorGradient> tensors;
  std::vector<std::pair<int, int>> narrowed;  ///< Sums in float32, and the results that they give.

 private:
  int declare(int position, DType dtype) {
    Parameter parameter = source_.parameters[position];
    parameter.name = "grad_" + parameter.name;
    parameter.dtype = dtype;
    const Output* output = source_.output_at(position);
    Output gradient = {.like = output ? output->like : position};
    if (parameter.kind == Parameter::Kind::Tensor)
      gradient.shape = replay_(extents(source_.parameter(Op::Tensor, position)));
    return graph_.add_output(parameter, gradient);
  }

  const Forward& forward_;
  Graph& source_;
  Replay& replay_;
  Graph& graph_;
};

/// Starts the backward by checking that each gradient has the shape of its result.
void check_given_shapes(Graph& graph, const Graph& source, Replay& replay) {
  const Nodes statements = std::exchange(graph.body.nodes, {});
  for (int i = 0; i < std::ssize(source.results); ++i) {
    const int given = source.inputs() + i;
    if (!graph.parameters[given].has_tensors()) continue;
    const Output& result = *source.output_at(source.results[i]);
    if (graph.parameters[given].kind == Parameter::Kind::List) {
      require_shapes(given, result.like);
    } else {
      require_shape(graph.parameter(Op::Tensor, given), replay(result.shape));
    }
  }
  graph.body.nodes.insert(graph.body.nodes.end(), statements.begin(), statements.end());
}

std::shared_ptr<Graph> build_backward(const Forward& forward, const Request& request) {
  const Graph& source = forward.graph();
  std::vector<Parameter> parameters(source.parameters.begin(),
                                    source.parameters.begin() + source.inputs());
  parameters.insert(parameters.end(), request.gradients.begin(), request.gradients.end());
  auto graph = std::make_shared<Graph>(source.name + "_backward", parameters);
  graph->returns_tuple = true;
  Builder in(*graph, graph->body);
  if (!source.body.nodes.empty()) in.where = source.body.nodes[0]->where;

  Replay replay(forward);
  Gradients gradients(forward, replay);
  for (const int input : request.wanted) gradients.add_result(input);
  for (int output = source.inputs(); output < std::ssize(source.parameters); ++output) {
    const auto result = std::ranges::find(source.results, output) - source.results.begin();
    const bool is_given =
        result < std::ssize(source.results) && request.gradients[result].has_tensors();
    gradients.add_output(output,
                         is_given ? std::optional<int>(source.inputs() + result) : std::nullopt);
  }
  replay.run_first_time();
  Sweep(forward, replay, gradients.tensors, request.repeatable).reverse_kernel();

  const std::vector<int> results = graph->results;
  for (const auto& [wide, narrow] : gradients.narrowed) graph->results.push_back(wide);
  keep_what_is_needed(*graph);
  graph->results = results;
  walk(graph->body, [&](const Node* node) {
    if (const auto lost = replay.lost.find(node); lost != replay.lost.end())
      throw KernelError(node->where, cat(source.name, " cannot be differentiated: ", lost->second));
  });
  in.where = {};
  check_given_shapes(*graph, source, replay);
  simplify_additions(*graph);
  for (const auto& [wide, narrow] : gradients.narrowed) narrow_output(*graph, wide, narrow);
  return graph;
}

}  // namespace

std::shared_ptr<Graph> reverse(const Graph& kernel, const passes::TileScales& scales,
                               const Request& request) {
  if (stack_is_low(kStackForNesting))
    return on_new_stack([&] { return reverse(kernel, scales, request); });
  return build_backward(Forward(kernel, scales, request), request);
}

}  // namespace tilewright::autodiff
