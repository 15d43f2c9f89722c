#include "backends/check/interpreter.h"

#include <algorithm>

#include "backends/check/machine.h"
#include "ir/launch_values.h"
#include "ir/printer.h"
#include "ir/scan.h"
#include "support/interrupt.h"
#include "support/stack.h"

namespace tilewright::check {
namespace {

using ir::Block;
using ir::Node;
using ir::Op;

enum class Flow { Next, Break, Continue };

class Interpreter {
 public:
  explicit Interpreter(const Job& job)
      : job_(job),
        golden_(job),
        machine_(job, progress_),
        values_(job.graph.size()),
        computed_in_(job.graph.size()) {}

  CheckReport run() {
    try {
      visits_[job_.graph.body.scope] = ++visit_count_;
      for (Node* statement : job_.graph.body.nodes) {
        machine_.begin_sums(passes::private_accumulations(statement, job_.layout));
        run(statement);
        machine_.end_sums();
      }
      machine_.free_since(0);
    } catch (const std::bad_alloc&) {
      progress_.fail(
          running_, "there is not enough memory to check this tile; work through it with tw.steps");
    }
    return machine_.finish(golden_);
  }

 private:
  // Values.

  /// A floating node is computed when it is first needed after its scope was entered.
  const Value& value(const Node* node) {
    Value& result = values_[node->id];
    if (!node->floats && node->op != Op::TileSize) return result;
    const int64_t visit = node->uses(Op::Element) ? combination_ : visits_[node->scope];
    if (computed_in_[node->id] == visit) return result;
    if (stack_is_low()) return *on_new_stack([&] { return &value(node); });
    if (node->op == Op::Select) {
      // A conditional expression runs only one side.
      result = value(node->args[integer(node->args[0]) ? 1 : 2]);
    } else if (is_elementwise(node->op) || node->op == Op::Ramp) {
      compute(node);
    } else {
      set(node, leaf(node));
    }
    computed_in_[node->id] = visit;
    return result;
  }

  Scalar leaf(const Node* node) {
    switch (node->op) {
      case Op::Const: return node->value();
      case Op::Undefined: return {};
      case Op::Element: return elements_[node->number()];
      case Op::Argument: return ir::scalar_of(job_.arguments[node->parameter()]);
      case Op::Count: return {std::ssize(ir::tensors_of(job_.arguments[node->parameter()]))};
      case Op::Dim: return {region(node->memory(), node).shape[node->axis()]};
      case Op::TileSize: return {job_.tile_sizes.at(node->id)};
      case Op::Size: {
        const Node* index = node->index();
        return {std::min(integer(index->step()), integer(index->stop()) - integer(index))};
      }
      default: throw InternalError(cat("cannot interpret '", name_of(node->op), "'"));
    }
  }

  int64_t integer(const Node* node) { return value(node).data[0].integer; }
  void set(const Node* node, Scalar scalar) { values_[node->id].data.assign(1, scalar); }

  Extents integers(ir::NodeSpan nodes) {
    Extents results;
    for (const Node* node : nodes) results.push_back(integer(node));
    return results;
  }

  std::vector<const Value*> values(ir::NodeSpan nodes) {
    std::vector<const Value*> results;
    for (const Node* node : nodes) results.push_back(&value(node));
    return results;
  }

  void compute(const Node* node) {
    const std::vector<const Value*> inputs = values(node->args);
    Value& result = values_[node->id];
    result.resize(integers(node->shape));
    const int64_t operations = compute_tile(node, inputs, result);
    // A node without a place is the compiler's own arithmetic on sizes.
    if (node->where.file.empty()) return;
    if (node->rank() > 0 || is_float(node->dtype)) machine_.compute(operations);
    if ((node->op == Op::FloorDiv || node->op == Op::Mod) && !is_float(node->dtype))
      check_divisor(node, *inputs[1], result);
    if (!job_.options.finite) return;
    if (const std::string found = find_new_nonfinite(node, inputs, result); !found.empty())
      fail_at(node, found);
  }

  /// Combines each element with the result before it, in order.
  void scan(const Node* node) {
    const auto [count, axis, reverse] = node->get<ir::attr::Scan>();
    const ir::ScanOperands operands(node);
    const std::vector<const Value*> captured = values(operands.captured);
    std::vector<Value>& results = components_[node] = {};
    for (const Node* input : operands.inputs) results.push_back(value(input));
    const int64_t size = std::ssize(results[0].data);
    const int64_t stride = dense_strides(results[0].shape)[axis];
    for (int64_t done = 0; done < size; ++done) {
      poll_interrupt(done);
      if (done / stride % results[0].shape[axis] == 0) continue;
      const int64_t later = reverse ? size - 1 - done : done;
      elements_.clear();
      for (const int64_t place : {reverse ? later + stride : later - stride, later}) {
        for (const Value& result : results) elements_.push_back(result.data[place]);
      }
      for (const Value* tile : captured) elements_.push_back(tile->data[later]);
      combination_ = ++visit_count_;
      for (int i = 0; i < count; ++i) results[i].data[later] = value(operands.combined[i]).data[0];
    }
  }

  /// Equal scalars share a node, which has the line of the first. So the user's line is shown too.
  [[noreturn]] void fail_at(const Node* node, const std::string& problem) const {
    if (node->floats && node->where.line != running_->where.line)
      progress_.fail_with(node, problem, running_, "its result is needed here");
    progress_.fail(node, problem);
  }

  void check_divisor(const Node* node, const Value& divisor, const Value& result) const {
    const auto zero = std::ranges::find(divisor.data, 0, &Scalar::integer);
    if (zero == divisor.data.end() || result.data.empty()) return;
    if (divisor.shape.empty()) fail_at(node, "division by zero");
    fail_at(node, "division by zero: the divisor is 0 at element " +
                      index_text(unflatten(zero - divisor.data.begin(), divisor.shape)));
  }

  // Memory.

  Region& region(const Node* memory, const Node* site) {
    if (memory->op != Op::Tensor) return machine_.local(memory, site);
    return machine_.tensor(memory->parameter(),
                           memory->args.empty() ? 0 : integer(memory->member()));
  }

  /// Evaluates the operands of a Load or a Store.
  Machine::Access access(const Node* node) {
    const auto inputs = std::span(node->args).subspan(1, node->coordinates().size() + 1);
    return {node, integers(node->shape), values(inputs), region(node->memory(), node)};
  }

  void index_tile(const Node* load) {
    const Value& source = value(load->memory());
    const Extents shape = integers(load->shape);
    Lanes lanes;
    lanes.locate(load, shape, values(std::span(load->args).subspan(1)), "the tile", source.shape,
                 dense_strides(source.shape), progress_);
    Value& result = values_[load->id];
    result.resize(shape);
    lanes.each([&](size_t lane, int64_t element) { result.data[lane] = source.data[element]; });
  }

  void load(const Node* node) {
    if (!node->memory()->is_memory()) return index_tile(node);
    if (node->is_copy()) return;  // its store does both halves
    machine_.load(access(node), values_[node->id]);
  }

  void store(const Node* node) {
    const Machine::Access target = access(node);
    if (node->is_copy()) return machine_.copy(access(node->stored()), target);
    machine_.store(target, value(node->stored()));
  }

  // Statements.

  void check(const Node* node) {
    const Extents shape = integers(node->shape);
    const Value& condition = value(node->condition());
    for (Rows row(shape); row; ++row) {
      for (int64_t i = 0; i < row.length; ++i) {
        if (row.of(condition)[i].integer) continue;
        std::vector<std::string> shown;
        for (const Node* arg : node->values())
          shown.push_back(ir::to_text(row.of(value(arg))[i], arg->dtype));
        const std::string place =
            shape.empty() ? "" : ", at element " + index_text(unflatten(row.first + i, shape));
        const std::string problem = progress_.explain(node, ir::fill_in(node, shown) + place);
        if (node->condition()->uniform) throw RefusedError(problem);
        throw CheckError(problem);
      }
    }
  }

  void print(const Node* node) {
    std::vector<std::string> shown;
    for (const Node* arg : node->args) {
      const Value& tile = value(arg);
      shown.push_back(
          ir::tile_text(tile.shape, arg->dtype, [&](int64_t i) { return tile.data[i]; }));
    }
    job_.print(ir::fill_in(node, shown) + "\n");
  }

  void pass(ir::NodeSpan nodes) {
    passed_.resize(nodes.size());
    for (size_t i = 0; i < nodes.size(); ++i) passed_[i] = value(nodes[i]);
  }

  /// Gives the values that were passed last to a block's parameters, or to a node's results.
  void receive(const ir::Nodes& nodes) {
    for (size_t i = 0; i < nodes.size(); ++i) {
      Value& received = values_[nodes[i]->id];
      std::swap(received, passed_[i]);
      received.resize(integers(nodes[i]->shape));  // an Undefined has no shape
    }
  }

  Flow run(const Block& block, std::span<const Step> steps = {}) {
    // Prints and polls must stay on this thread.
    if (running_ && stack_is_low()) {
      throw KernelError(running_->where,
                        "this is nested too deeply for this thread's stack; check the kernel from "
                        "a thread with a larger one");
    }
    visits_[block.scope] = ++visit_count_;
    for (const Step& step : steps) set(step.index, {step.start});
    receive(block.parameters);
    progress_.steps.insert(progress_.steps.end(), steps.begin(), steps.end());
    const size_t allocations = machine_.allocations();
    Flow flow = Flow::Next;
    for (auto node = block.nodes.begin(); node != block.nodes.end() && flow == Flow::Next; ++node)
      flow = run(*node);
    machine_.free_since(allocations);
    progress_.steps.resize(progress_.steps.size() - steps.size());
    poll_interrupt();
    return flow;
  }

  Flow run(const Node* node) {
    running_ = node;
    if (node->rank() > 0) poll_interrupt();
    if (is_loop(node->op)) pass(node->initial_values());
    switch (node->op) {
      case Op::If: {
        const Flow flow = run(node->blocks[integer(node->condition()) ? 0 : 1]);
        if (flow != Flow::Next) return flow;
        break;
      }
      case Op::Yield: pass(node->values()); break;
      case Op::Continue: pass(node->values()); return Flow::Continue;
      case Op::Break: pass(node->values()); return Flow::Break;
      case Op::Parallel:
      case Op::For: run_counted_loop(node); break;
      case Op::Loop:
        for (Step step = {node, 0, 1}; run(node->blocks[0], {&step, 1}) != Flow::Break;)
          ++step.start;
        break;
      case Op::Scan: scan(node); break;
      case Op::Component: values_[node->id] = components_.at(node->input())[node->number()]; break;
      case Op::Load: load(node); break;
      case Op::Store: store(node); break;
      case Op::Check: check(node); break;
      case Op::Print: print(node); break;
      case Op::Probe: golden_.compare_probe(node, values(node->args)); break;
      case Op::Buffer:
      case Op::Scratch:
      case Op::Queue: machine_.allocate(node, integers(node->shape)); break;
      case Op::Acquire:
      case Op::Pop:
      case Op::Push:
      case Op::Release: machine_.use_queue(node); break;
      case Op::Valid: set(node, {region(node->memory(), node).valid[node->axis()]}); break;
      case Op::Resize: region(node->memory(), node).resize(integers(node->values())); break;
      case Op::Barrier: machine_.barrier(); break;
      default: compute(node);
    }
    receive(node->results);
    return Flow::Next;
  }

  void run_counted_loop(const Node* loop) {
    const auto indices = loop->indices();
    std::vector<Extents> bounds;
    Extents trips;
    int64_t count = 1;
    for (const Node* index : indices) {
      Extents& range = bounds.emplace_back(integers(index->args));
      if (loop->op == Op::Parallel && index->step()->op == Op::TileSize) {
        // One iteration could not race, and another device may well choose smaller tiles.
        const int64_t length = range[1] - range[0];
        range[2] = job_.tile_sizes.at(index->step()->id);
        if (length > 1 && length <= range[2]) range[2] = (length + 1) / 2;
        set(index->step(), {range[2]});
      }
      trips.push_back(std::max<int64_t>(range[1] - range[0] + range[2] - 1, 0) / range[2]);
      if (__builtin_mul_overflow(count, trips.back(), &count)) count = INT64_MAX;
    }
    const auto steps_of = [&](int64_t iteration) {
      const Extents position = unflatten(iteration, trips);
      std::vector<Step> steps;
      for (size_t i = 0; i < indices.size(); ++i) {
        const bool descends = indices[i]->find<ir::attr::Descending>();
        const int64_t tile = descends ? trips[i] - 1 - position[i] : position[i];
        const int64_t start = bounds[i][0] + tile * bounds[i][2];
        steps.push_back({indices[i], start, std::min(bounds[i][2], bounds[i][1] - start)});
      }
      return steps;
    };
    const bool parallel = loop->op == Op::Parallel;
    const bool outermost = parallel && progress_.steps.empty();
    const bool ragged = parallel && (!outermost || ragged_loop_in(loop));
    if (outermost) {
      ragged_iterations_.clear();
      machine_.begin_parallel_loop(
          [&](int64_t number) { return ragged ? ragged_iterations_[number] : steps_of(number); });
    }
    for (int64_t iteration = 0; iteration < count; ++iteration) {
      const std::vector<Step> steps = steps_of(iteration);
      if (parallel) machine_.begin_iteration(ragged ? number_ragged_iteration(steps) : iteration);
      if (run(loop->blocks[0], steps) == Flow::Break) break;
    }
    if (outermost) machine_.end_parallel_loop();
  }

  /// The iterations of all levels of a ragged loop are numbered as they begin.
  int64_t number_ragged_iteration(const std::vector<Step>& steps) {
    std::vector<Step>& path = ragged_iterations_.emplace_back(progress_.steps);
    path.insert(path.end(), steps.begin(), steps.end());
    return std::ssize(ragged_iterations_) - 1;
  }

  const Job& job_;
  Progress progress_;
  Golden golden_;
  Machine machine_;
  const Node* running_ = nullptr;

  std::vector<Value> values_;
  std::vector<Value> passed_;         ///< By the latest terminator, or the loop that began last.
  std::vector<int64_t> computed_in_;  ///< By node: the visit to its scope that it is valid for.
  std::unordered_map<int, int64_t> visits_;  ///< By scope: the number of the current visit.
  int64_t visit_count_ = 0;

  std::vector<std::vector<Step>> ragged_iterations_;
  std::unordered_map<const Node*, std::vector<Value>> components_;  ///< By Scan.
  std::vector<Scalar> elements_;  ///< What a Scan's function is being applied to,
  int64_t combination_ = 0;       ///< and the number of that visit.
};

}  // namespace

CheckReport interpret(const Job& job) {
  job.options.device.validate();
  return Interpreter(job).run();
}

}  // namespace tilewright::check
