#include "backends/cpu/codegen.h"

#include <algorithm>
#include <map>

#include "backends/cpu/accumulators.h"
#include "backends/cpu/nest.h"
#include "backends/cpu/orderings.h"
#include "backends/cpu/writer.h"
#include "ir/arith.h"
#include "ir/limits.h"
#include "support/stack.h"
#include "support/text.h"

namespace tilewright::cpu {
namespace {

using ir::Block;
using ir::Node;
using ir::Op;

constexpr int64_t kMostOnStack = 256;  // elements of one buffer

class KernelWriter {
 public:
  KernelWriter(const Target& target, const Streamable& streamable)
      : target_(target), streamable_(streamable) {}

  Code run(ir::Graph& graph, std::string_view name) {
    const std::string body = out_.braced([&] {
      out_.line("int fuel = 1024;");
      for (Node* statement : graph.body.nodes) write_top_level(statement);
    });
    return {cat("INLINE void ", name, "(Worker* worker, const abi::Argument* arguments) ", body,
                "\n\n"),
            out_.sites, out_.scratch_slots()};
  }

 private:
  void write(const Block& block) {
    for (Node* node : block.nodes) write(node);
  }

  void write(Node* node) {
    switch (node->op) {
      case Op::Buffer: return write_buffer(node);
      case Op::Nest: return write_nest(out_, node, target_, streamable_);
      case Op::Let: return out_.let(node);
      case Op::MatMul: return write_matmul(node);
      case Op::Print: return write_print(node);
      case Op::SortRows: return write_sort(out_, node);

      case Op::For:
        return out_.loop(unroll_pragma(node->index()), node->index(),
                         [&] { write_iteration(node); });
      case Op::Loop: return out_.block("for (;;)", [&] { write_iteration(node); });
      case Op::If: return out_.branch(node, [&](const Block& block) { write(block); });
      case Op::Break: return out_.line("break;");
      case Op::Continue: return out_.line("continue;");
      default: throw InternalError(cat("'", name_of(node->op), "' was not lowered"));
    }
  }

  void write_buffer(const Node* buffer) {
    const std::string name = out_.fresh_name("buffer");
    const std::string_view type = storage_type(buffer->dtype);
    const int64_t most = ir::product(*buffer->graph, buffer->shape)->range.high;
    if (most <= kMostOnStack) {
      // A lambda must capture the pointer, not copy the array.
      out_.line(cat(most > 1 ? "alignas(VECTOR_BYTES) " : "", type, " ", name, "_array[",
                    std::max<int64_t>(most, 1), "], *const ", name, " = ", name, "_array;"));
    } else {
      out_.line(cat("const auto ", name, " = ", out_.scratch(buffer->dtype, buffer->shape), ";"));
      out_.line(cat("if (!", name, ") return;"));
    }
    out_.bind(buffer, name);
  }

  void write_matmul(const Node* product) {
    const std::string types =
        join(product->args, ", ", [](const Node* matrix) { return storage_type(matrix->dtype); });
    out_.line(cat("if (!Product<", types, ">{", out_.matrices(product), ", ",
                  product->update() == ir::Update::Add, "}.run(worker, ", out_.product_slot(),
                  ")) return;"));
  }

  void write_print(const Node* print) {
    std::string views;
    for (const Node* buffer : print->values())
      views += cat("{", out_.scalar(buffer), ", {", out_.list(buffer->shape), "}}, ");
    const std::string name = out_.fresh_name("shown");
    out_.line(cat("const abi::View ", name, "[] = {", views, "{}};"));
    out_.line(cat("worker->print(worker, ", out_.site(print), ", ", name, ");"));
  }

  void write_iteration(const Node* loop) {
    const bool heavy = contains(loop->blocks[0], [](const Node* node) { return node->rank() > 0; });
    out_.line(cat("if (!may_go_on(worker, fuel, ", heavy ? 16 : 1, ")) return;"));
    write(loop->blocks[0]);
  }

  static std::string unroll_pragma(const Node* index) {
    const auto* unroll = index->find<ir::attr::Unroll>();
    return unroll ? cat("_Pragma(\"GCC unroll ", unroll->copies, "\") ") : "";
  }

  /// The iterations of all of a parallel loop's indices, numbered in row-major order.
  void write_iterations(const Node* loop, const std::string& begin, const std::string& end) {
    const auto indices = loop->indices();
    const std::string header =
        cat("for (i64 task = ", begin, ", stop = ", end, "; task < stop; ++task)");
    out_.block(unroll_pragma(indices.back()) + header, [&] {
      out_.bind_indices(loop, "task");
      write_iteration(loop);
    });
  }

  void write_top_level(Node* statement) {
    const std::vector<Accumulator> accumulators = accumulators_of(statement);
    if (!accumulators.empty())
      return out_.block("", [&] { write_groups(statement, accumulators); });
    if (statement->op != Op::Parallel) return write(statement);
    const std::string count = out_.scalar(ir::iteration_count(statement));
    const std::string work = out_.scalar(statement->operand(ir::Role::Work));
    const std::string body =
        closure("i64 begin, i64 end", [&] { write_iterations(statement, "begin", "end"); });
    out_.line(cat("if (!parallel(worker, ", count, ", ", work, ", ", body, ")) return;"));
  }

  /// A statement other than a parallel loop is one group.
  void write_groups(Node* statement, const std::vector<Accumulator>& accumulators) {
    std::string parameters = "i64 group";
    std::string arguments;
    for (const Accumulator& each : accumulators) {
      const std::string name = out_.fresh_name("sums");
      const DType dtype = each.target->dtype;
      out_.line(cat("Sums<", storage_type(dtype), ", ",
                    each.of_a_tile    ? "f32"
                    : is_float(dtype) ? "f64"
                                      : "i64",
                    "> ", name, "(worker, ", out_.new_slot(), ", ",
                    out_.list(ir::Nodes{each.target, each.lowest, each.highest, each.certain}),
                    ");"));
      parameters += ", auto* " + (out_.private_sums[each.target] = out_.fresh_name("part"));
      arguments += ", &" + name;
    }
    const bool parallel = statement->op == Op::Parallel;
    const std::string groups = parallel ? out_.scalar(statement->groups()) : "1";
    const std::string work = parallel ? out_.scalar(statement->operand(ir::Role::Work)) : "0";
    const std::string body = closure(parameters, [&] {
      if (!parallel) return write(statement);
      const std::string count = out_.scalar(ir::iteration_count(statement));
      const std::string each = cat(count, " / ", groups);
      const std::string longer = cat(count, " % ", groups);
      const auto start = [&](const char* group) {
        return cat(group, " * (", each, ") + min(", group, ", ", longer, ")");
      };
      write_iterations(statement, start("group"), start("(group + 1)"));
    });
    out_.line(
        cat("if (!accumulate(worker, ", groups, ", ", work, ", ", body, arguments, ")) return;"));
  }

  /// A lambda that any thread may run.
  std::string closure(const std::string& parameters, const std::function<void()>& fill) {
    const std::string body = out_.braced([&] {
      out_.line("int fuel = 1024;");
      fill();
    });
    return cat("[=](Worker* worker, ", parameters, ") __attribute__((always_inline)) ", body);
  }

  const Target& target_;
  const Streamable& streamable_;
  Writer out_;
};

}  // namespace

std::string_view prelude_file(std::string_view name) {
  static const std::map<std::string_view, std::string_view> files = {
#include "cpu_prelude.inc"
  };
  return files.at(name);
}

std::string prelude(const ir::Graph& graph, const Target& target, std::string_view functions) {
  // Parsing takes a good part of a first call, so these are left out unless the code names them.
  const std::pair<const char*, std::vector<const char*>> optional[] = {
      {"transpose", {"load_square(", "Product<"}},
      {"table", {"Table<"}},
      {"power", {"pow("}},
      {"matmul", {"Product<"}},
      {"accumulate", {"Sums<"}},
      {"atomics", {"atomic_add"}},
      {"scan", {"Running<"}},
      {"sort", {"sort_rows("}}};
  const auto is_named = [&](const char* use) { return functions.find(use) != functions.npos; };
  std::string text =
      cat("#define VECTOR_BYTES ", target.vector_bytes, "\n\nnamespace {\nnamespace tw {\n\n");
  for (const char* name :
       {"abi", "vector", "arithmetic", "memory", "sums", "launch", "math", "division"})
    text += cat(prelude_file(name), "\n");
  for (const auto& [name, uses] : optional) {
    if (std::ranges::any_of(uses, is_named)) text += cat(prelude_file(name), "\n");
  }
  if (ir::has_half_bitcast(graph)) text.insert(0, "#define KEEP_NAN_BITS\n");
  return text;
}

Code generate_function(ir::Graph& graph, const Target& target, std::string_view name) {
  if (stack_is_low(ir::kStackForNesting))
    return on_new_stack([&] { return generate_function(graph, target, name); });
  return KernelWriter(target, Streamable(graph)).run(graph, name);
}

Code generate(ir::Graph& graph, const Target& target) {
  Code code = generate_function(graph, target, "kernel");
  code.source = cat(prelude(graph, target, code.source), code.source,
                    "}  // namespace tw\n}  // namespace\n\nextern \"C\" void ", kEntryName,
                    "(void* worker, const void* arguments) {\n"
                    "  tw::kernel(static_cast<tw::Worker*>(worker), static_cast<const "
                    "tw::abi::Argument*>(arguments));\n}\n");
  return code;
}

}  // namespace tilewright::cpu
