#include "backends/cuda/codegen.h"

#include <algorithm>
#include <map>

#include "backends/cuda/barriers.h"
#include "backends/cuda/nest.h"
#include "ir/arith.h"
#include "ir/limits.h"
#include "support/stack.h"
#include "support/text.h"

namespace tilewright::cuda {
namespace {

using ir::Block;
using ir::Node;
using ir::Op;

constexpr int64_t kSharedOnEveryCard = 99 << 10;

std::string prelude(const ir::Graph& graph) {
  const std::map<std::string_view, std::string_view> files = {
#include "cuda_prelude.inc"
  };
  std::string text = cat(files.at("device"), "\nnamespace tw {\n\n");
  for (const char* name : {"abi", "types", "arithmetic", "memory", "atomics", "block", "launch"})
    text += cat(files.at(name), "\n");
  if (contains(graph.body, [](const Node* node) { return node->op == Op::MatMul; }))
    text += cat(files.at("matmul"), "\n", files.at("fragments"), "\n");
  if (ir::has_half_bitcast(graph)) text.insert(0, "#define KEEP_NAN_BITS\n");
  return text;
}

bool has_exact_size(const Node* buffer) {
  return std::all_of(buffer->shape.begin(), buffer->shape.end(),
                     [](const Node* extent) { return extent->uniform; });
}

/// Whether a stage may end before its last statement.
bool may_stop(const Stage& stage) {
  return contains(stage.body, [&](const Node* node) {
    return node->is_fatal() || (node->op == Op::Buffer &&
                                is_placed_at_launch(stage.space_of(node)) && !has_exact_size(node));
  });
}

/// Whether a stage only declares buffers for later stages.
bool does_nothing(const Stage& stage) {
  return !may_stop(stage) &&
         !contains(stage.body, [](const Node* node) { return node->op != Op::Buffer; });
}

/// Whether a stage holds few values at once: it is short, straight code, or has one loop and one
/// product on tensor cores.
bool is_light(const Stage& stage) {
  constexpr int kCostliestLightPoint = 80;
  int loops = 0;
  int products = 0;
  int checks = 0;  // each is a call, across which values must be kept
  bool is_heavy = false;
  walk(stage.body, [&](const Node* node) {
    loops += is_loop(node->op);
    checks += node->op == Op::Check;
    is_heavy |= node->is_fatal() || (node->op == Op::Write && node->dtype == DType::Float64) ||
                (node->op == Op::Nest && passes::cost_per_point(node) > kCostliestLightPoint);
    if (node->op != Op::MatMul) return;
    ++products;
    is_heavy |= stage.whole_rows || !is_tiled(node) || !ir::is_half(node->left()->dtype);
  });
  return loops == products && products <= 1 && checks <= 2 && !is_heavy;
}

struct StageFunction {
  std::string body;
  bool is_light;  ///< The assembler may then be thrifty with registers.
};

class StageWriter {
 public:
  StageWriter(Writer& out, const Stage& stage, const passes::Layout& layout,
              passes::Assumptions& assumptions)
      : out_(out),
        stage_(stage),
        barriers_(place_barriers(stage, layout)),
        context_{out, stage, assumptions, {stage.body, layout}} {}

  /// Its function. That is skipped if there is a `prerequisite` that did not run to its
  /// end.
  StageFunction run(const Stage* prerequisite, LaunchSpec& spec) {
    const std::string body = out_.braced([&] {
      out_.line("const i64 thread = device::thread();");
      note_finished("false");
      if (prerequisite) out_.line(cat("if (!", out_.saved(prerequisite, DType::Bool), ") return;"));
      out_.bind(stage_.thread, "thread");
      Node* tasks = stage_.loop ? write_parallel(stage_.loop) : write_serial();
      if (tasks->uniform) spec.launches.front().tasks = spec.values.add(tasks);
    });
    return {body, !repeats_ && is_light(stage_)};
  }

 private:
  void note_finished(const char* value) {
    if (out_.is_saved(&stage_))
      out_.line(cat("if (thread == 0) ", out_.saved(&stage_, DType::Bool), " = ", value, ";"));
  }

  // These two return how many blocks they could occupy.

  Node* write_serial() {
    write_body([&] {
      write(stage_.body);
      note_finished("true");
    });
    return stage_.thread->graph->integer(1);
  }

  Node* write_parallel(Node* loop) {
    Node* iterations = ir::iteration_count(loop);
    const std::string count = out_.scalar(iterations);
    const auto share = [](const char* i, const std::string& end) {
      return cat("ROLLED for (i64 ", i, " = device::block(); ", i, " < ", end, "; ", i,
                 " += device::blocks())");
    };
    const bool few =
        context_.assumptions.holds(ir::less_equal(iterations, loop->graph->integer(INT32_MAX)));
    const auto write_iteration = [&] {
      out_.bind_indices(loop, "task", few ? "u32" : "u64");
      write_body([&] { write(stage_.body); });
    };
    if (ir::is_constant(loop->groups(), 0)) {
      // A launch that spills has fewer blocks than tasks.
      const auto may_spill = [](const auto& place) {
        return place.second.space == MemorySpace::Spillable;
      };
      repeats_ = !few || !iterations->uniform || std::ranges::any_of(stage_.places, may_spill);
      out_.block(repeats_ ? share("task", count) : "", [&] {
        if (!repeats_) out_.line("const i64 task = device::block();");
        write_iteration();
      });
      return iterations;
    }
    repeats_ = true;
    const std::string groups = out_.scalar(loop->groups());
    out_.block(share("group", groups), [&] {
      out_.bind(ir::group_of(loop), "group");
      out_.block(cat("ROLLED for (i64 task = group * ", count, " / ", groups,
                     ", end = (group + 1) * ", count, " / ", groups, "; task < end; ++task)"),
                 write_iteration);
    });
    return loop->groups();
  }

  /// However the body ends, its copies and its accesses finish before the next iteration starts.
  void write_body(const std::function<void()>& fill) {
    out_.block("", fill);
    const bool continues =
        contains(stage_.body, [](const Node* node) { return node->op == Op::Continue; });
    if (continues || may_stop(stage_)) out_.line("stop:;");
    if (contains(stage_.body, &Node::is_copy)) out_.line("wait_for_copies(0);");
    const bool reuses_memory = contains(stage_.body, [&](const Node* node) {
      return (node->op == Op::Write || node->op == Op::Buffer) &&
             is_reused(node->op == Op::Write ? node->memory() : node);
    });
    if (repeats_ && reuses_memory) out_.line("device::barrier();");
  }

  bool is_reused(const Node* memory) const {
    return memory->op == Op::Buffer && !is_per_thread(stage_.space_of(memory));
  }

  void write(const Block& block) {
    for (Node* node : block.nodes) write(node);
  }

  void write(Node* node) {
    if (barriers_.contains(node)) out_.line("device::barrier();");
    switch (node->op) {
      case Op::Buffer: return write_buffer(node);
      case Op::Nest: return write_nest(context_, node);
      case Op::Let: return write_let(node);
      case Op::MatMul: return write_matmul(node);
      case Op::Print: return write_print(node);
      case Op::For:
        return out_.loop(unroll_pragma(node->index()), node->index(),
                         [&] { write_loop_body(node); });
      case Op::Loop: return out_.block("for (;;)", [&] { write_loop_body(node); });
      case Op::If: return out_.branch(node, [&](const Block& block) { write(block); });
      case Op::Break: return out_.line("break;");
      case Op::Continue: return out_.line(loops_ > 0 ? "continue;" : "goto stop;");
      case Op::Push: return out_.line("device::commit_copies();");
      case Op::Barrier: return out_.line(cat("wait_for_copies(", out_.scalar(node->input()), ");"));
      default: throw InternalError(cat("'", name_of(node->op), "' was not lowered"));
    }
  }

  static std::string unroll_pragma(const Node* index) {
    const auto* unroll = index->find<ir::attr::Unroll>();
    return unroll ? cat("_Pragma(\"unroll ", unroll->copies, "\") ") : "ROLLED ";
  }

  void write_loop_body(const Node* loop) {
    ++loops_;
    write(loop->blocks[0]);
    --loops_;
  }

  void write_let(const Node* let) {
    out_.let(let);
    if (out_.is_saved(let))
      out_.line(
          cat("if (thread == 0) ", out_.saved(let, let->dtype), " = ", out_.scalar(let), ";"));
  }

  void write_buffer(const Node* buffer) {
    const MemorySpace space = stage_.space_of(buffer);
    const std::string name = out_.fresh_name("buffer");
    out_.bind(buffer, name);
    if (is_placed_at_launch(space)) {
      out_.line(cat("const auto ", name, " = ", out_.allocate(buffer, space), ";"));
      if (!has_exact_size(buffer)) check_capacity(buffer);
      return;
    }
    const Stage::Place& place = stage_.places.at(buffer);
    const std::string_view type = storage_type(buffer->dtype);
    if (space == MemorySpace::Shared)
      return out_.line(cat("const auto ", name, " = in_shared<", type, ">(", place.offset, ");"));
    out_.line(cat(space == MemorySpace::Private ? std::string(type) : value_type(buffer->dtype),
                  " ", name, "[", place.elements, "] = {};"));
  }

  void check_capacity(const Node* buffer) {
    Node check = {.op = Op::Check,
                  .args = {buffer->graph->boolean(false)},
                  .attributes = ir::attr::Message{.text = {"a tile of shape ("}, .fatal = true},
                  .where = buffer->where};
    std::vector<std::string>& text = check.get<ir::attr::Message>().text;
    for (Node* extent : buffer->shape) {
      check.args.push_back(extent);
      text.emplace_back(", ");
    }
    text.back() =
        ") is larger than the room that the GPU had set aside before the launch; work through it "
        "with tw.steps, or bound its size by the shape of an argument";
    const std::string volume = join(buffer->shape, " * ", [&](const Node* extent) {
      return cat("f64(", out_.scalar(extent), ")");
    });
    out_.block(cat("if (", volume, " > ", out_.capacity_of(buffer), ")"), [&] {
      out_.line("if (thread == 0) " + out_.report(buffer->graph->add(std::move(check), 0)));
      out_.line("goto stop;");
    });
  }

  void write_matmul(const Node* product) {
    if (is_tiled(product)) return stage_.tiled(product).write(context_);
    const DType operands = product->left()->dtype;
    out_.line(cat(operands == product->dtype ? "multiply<" : "multiply_halves<",
                  storage_type(operands), ">(", out_.matrices(product), ", ",
                  product->update() == ir::Update::Add, ");"));
  }

  void write_print(const Node* print) {
    Node* values = print->graph->integer(0);
    for (const Node* buffer : print->values())
      values = ir::add(values, ir::add(ir::product(*print->graph, buffer->shape), buffer->rank()));
    out_.block(
        cat("if (thread == 0) if (Message message(p.mailbox()->prints, p.word[abi::kSender], ",
            out_.site(print), ", ", out_.scalar(values), ", false); message.fits())"),
        [&] {
          for (Node* buffer : print->values()) {
            ir::Nodes operands = buffer->shape;
            operands.insert(operands.begin(), buffer);
            out_.line(cat("message.put_tile(", out_.list(operands), ");"));
          }
          out_.line("message.send();");
        });
  }

  Writer& out_;
  const Stage& stage_;
  const std::unordered_set<const Node*> barriers_;
  const Context context_;
  bool repeats_ = false;  ///< Whether a block may run several iterations.
  int loops_ = 0;
};

/// Copies word[1] words, starting with word[2], to the address in word[0].
constexpr std::string_view kUpload = R"({
  ROLLED for (int i = device::thread(); i < p.word[1]; i += abi::kThreads) p.in_workspace<i64>(0)[i] = p.word[2 + i];
})";

}  // namespace

Code generate(const ir::Graph& safe, const passes::Layout& layout,
              std::span<const Argument> example) {
  if (stack_is_low(ir::kStackForNesting))
    return on_new_stack([&] { return generate(safe, layout, example); });
  const auto spec = std::make_shared<LaunchSpec>();
  const auto assumptions = std::make_shared<passes::Assumptions>(layout, example);
  const auto lower = [&] {
    spec->graph = safe.clone();
    passes::lower(*spec->graph, layout, assumptions.get());
    return split_into_stages(*spec->graph, layout);
  };
  std::vector<Stage> stages = lower();
  if (std::ranges::any_of(
          stages, [](const Stage& stage) { return stage.shared_bytes > kSharedOnEveryCard; })) {
    *assumptions = passes::Assumptions(layout, example);
    assumptions->computed_operands_are_held = false;
    stages = lower();
  }

  // A serial stage that stops, or is skipped, has all later stages skipped.
  std::vector<const Stage*> prerequisites = {nullptr};
  for (const Stage& stage : stages)
    prerequisites.push_back(!stage.loop && may_stop(stage) ? &stage : prerequisites.back());

  // From last to first, so that a stage knows which of its values the later ones need.
  Writer out(*spec,
             assumptions->is_narrow() && spec->graph->longest_tile <= passes::Assumptions::kNarrow);
  std::vector<StageFunction> functions;
  for (size_t i = stages.size(); i-- > 0;) {
    if (does_nothing(stages[i])) continue;
    spec->launches.insert(spec->launches.begin(),
                          {.threads = stages[i].threads, .shared_bytes = stages[i].shared_bytes});
    functions.insert(
        functions.begin(),
        StageWriter(out, stages[i], layout, *assumptions).run(prerequisites[i], *spec));
  }

  Code code = {
      prelude(*spec->graph), {}, out.sites, spec, assumptions, out.may_lock || !out.sites.empty()};
  const auto define = [&](const std::string& name, const std::string& bounds, int words,
                          std::string_view body) {
    code.entries.push_back(name);
    code.source += cat("STAGE(", bounds, ") ", name, "(const Words<",
                       std::min(words, abi::kMostWords), "> p) ", body, "\n\n");
  };
  for (size_t i = 0; i < functions.size(); ++i) {
    const LaunchSpec::Launch& launch = spec->launches[i];
    code.source += cat("// ", launch.shared_bytes, " bytes of shared memory",
                       launch.allocations.empty() ? "\n" : ", and more that the launch decides\n");
    define(cat("tilewright_stage_", i), cat(launch.threads, functions[i].is_light ? "" : ", 1"),
           spec->words, functions[i].body);
  }
  if (out.has_table()) define("tilewright_upload", cat(abi::kThreads), abi::kMostWords, kUpload);
  code.source += "}  // namespace tw\n";
  return code;
}

}  // namespace tilewright::cuda
