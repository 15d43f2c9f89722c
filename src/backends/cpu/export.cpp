#include "backends/cpu/export.h"

#include <algorithm>
#include <unordered_map>

#include "backends/cpu/codegen.h"
#include "ir/arith.h"
#include "ir/launch_values.h"
#include "ir/printer.h"
#include "support/stack.h"
#include "support/text.h"

namespace tilewright::cpu {
namespace {

using ir::Node;
using ir::Op;
using Kind = ir::Parameter::Kind;

// The keywords of C and C++, and the names that an exported file takes for itself.
constexpr std::string_view kReserved =
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t"
    " char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr"
    " constinit continue decltype default delete do double dynamic_cast else enum explicit export"
    " extern false float for friend goto if inline int long main mutable namespace new noexcept not"
    " not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires"
    " restrict return short signed sizeof static static_assert static_cast std struct switch"
    " template this thread_local throw true try tw tw_dense tw_tensor typedef typeid typename "
    "typeof"
    " union unsigned using virtual void volatile wchar_t while xor xor_eq ";

bool is_letter(char c) { return (c | 32) >= 'a' && (c | 32) <= 'z'; }
bool is_word_character(char c) { return is_letter(c) || c == '_' || (c >= '0' && c <= '9'); }

void check_name(const std::string& name) {
  if (!name.empty() && is_letter(name[0]) &&
      std::all_of(name.begin(), name.end(), is_word_character) &&
      kReserved.find(cat(" ", name, " ")) == std::string_view::npos) {
    return;
  }
  throw ArgumentError(
      cat("the last part of the path names the function, and '", name,
          "' cannot name one in C; leave out the extension, as in \"out/softmax\""));
}

/// Replaces every character that could end a C comment or its line.
std::string comment_safe(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](char c) { return !is_word_character(c); }, '_');
  return text;
}

std::string string_literal(std::string_view text) {
  std::string literal = "\"";
  for (const unsigned char c : text) {
    const bool is_safe = c >= ' ' && c <= '~' && c != '"' && c != '\\' && c != '?';
    literal +=
        is_safe ? std::string(1, static_cast<char>(c)) : cat("\\", c >> 6, c >> 3 & 7, c & 7);
  }
  return literal + "\"";
}

/// Tells the caller what to pass for an output, which the kernel would otherwise allocate.
std::string output_note(const ir::Graph& kernel, int position) {
  const ir::Output* output = kernel.output_at(position);
  if (!output) return "";
  const bool is_result = std::ranges::count(kernel.results, position) > 0;
  std::string shape = output->like >= 0 ? "that of " + kernel.parameters[output->like].name
                                        : ir::describe(output->shape);
  // The names in it are the author's, and must not end the comment.
  for (size_t at = 0; (at = shape.find("*/", at)) != std::string::npos;) shape[at] = '_';
  return cat(is_result ? "; a result" : "; working memory", ", whose shape is ", shape);
}

/// The C declaration. `label(i, suffix)` gives the name of parameter i; the suffix marks the length
/// of a list.
template <class Label>
std::string signature(const Exported& kernel, Label label) {
  std::vector<std::string> declared;
  for (size_t i = 0; i < kernel.safe.parameters.size(); ++i) {
    const ir::Parameter& parameter = kernel.safe.parameters[i];
    if (parameter.has_tensors()) declared.push_back(cat("const tw_tensor* ", label(i, "")));
    if (parameter.kind == Kind::List) declared.push_back(cat("int64_t ", label(i, "_count")));
    if (parameter.kind != Kind::Scalar) continue;
    declared.push_back(cat(is_float(parameter.dtype)     ? "double "
                           : is_integer(parameter.dtype) ? "int64_t "
                                                         : "bool ",
                           label(i, "")));
  }
  return cat("const char* ", kernel.name, "(", declared.empty() ? "void" : join(declared, ", "),
             ")");
}

/// Rebuilds a launch value in a copy of its graph, with `position` as the position in a list.
struct Importer {
  ir::Graph& graph;
  Node* position;
  std::unordered_map<const Node*, Node*> done = {};

  Node* operator()(const Node* node) {
    if (stack_is_low()) return on_new_stack([&] { return (*this)(node); });
    if (node->op == Op::TileSize) return (*this)(node->input());
    if (node->op == Op::Position) return position;
    if (const auto known = done.find(node); known != done.end()) return known->second;
    Node copy = *node;
    for (Node*& arg : copy.args) arg = (*this)(arg);
    return done[node] = graph.intern(std::move(copy));
  }
};

/// Makes the preconditions the first statements of a copy of the kernel.
std::shared_ptr<ir::Graph> with_preconditions(const Exported& kernel) {
  std::shared_ptr<ir::Graph> graph = kernel.safe.clone();
  Node* positions = graph->integer(1);
  for (int i = 0; i < std::ssize(graph->parameters); ++i) {
    if (graph->parameters[i].kind == Kind::List)
      positions = ir::max(positions, graph->parameter(Op::Count, i));
  }
  const int scope = graph->new_scope();
  Node* position = graph->add({.op = Op::Index,
                               .dtype = DType::Int64,
                               .args = {graph->integer(0), positions, graph->integer(1)}},
                              scope);
  Importer imported = {*graph, position};
  ir::Block checks = {{}, scope};
  for (const auto& [original, value] : kernel.static_sizes) {
    Node* size = imported(original);
    const std::vector<std::string> text = {ir::describe(size) + " is ",
                                           cat(", but the kernel was exported for ", value)};
    graph->append(
        checks, {.op = Op::Check,
                 .args = {ir::compute(Op::Eq, {size, graph->constant({value}, size->dtype)}), size},
                 .attributes = ir::attr::Message{.text = text, .fatal = true}});
  }
  for (const passes::Precondition& precondition : kernel.preconditions) {
    Node check = *precondition.check;
    check.set(ir::Role::Condition, precondition.holds);
    check.get<ir::attr::Message>().fatal = true;
    for (Node*& arg : check.args) arg = imported(arg);
    graph->append(checks, std::move(check));
  }
  graph->body.nodes.insert(graph->body.nodes.begin(),
                           graph->add({.op = Op::For, .args = {position}, .blocks = {checks}}, 0));
  return graph;
}

std::string site_table(const Code& code, std::string_view variant) {
  std::string texts;
  std::string sites;
  for (size_t i = 0; i < code.sites.size(); ++i) {
    const Node* check = code.sites[i];
    if (check->op == Op::Print)
      throw KernelError(check->where, "a kernel that prints cannot be exported");
    // The folders of the author's machine mean nothing to the kernel's users.
    const std::string& file = check->where.file;
    std::vector<std::string> pieces = check->get<ir::attr::Message>().text;
    if (!file.empty())
      pieces[0].insert(0,
                       cat(file.substr(file.find_last_of('/') + 1), ":", check->where.line, ": "));
    const std::string values = join(
        check->values(), "", [](const Node* value) { return is_float(value->dtype) ? 'f' : 'i'; });
    texts += cat("constexpr const char* ", variant, "_text_", i, "[] = {",
                 join(pieces, ", ", string_literal), "};\n");
    sites += cat("{", variant, "_text_", i, ", \"", values, "\", ",
                 check->is_fatal() ? "true" : "false", "}, ");
  }
  return cat(texts, "constexpr Site ", variant, "_sites[] = {", sites, "{}};\n\n");
}

std::string variant(const ir::Graph& checked, const passes::Layout& layout, const Target& target,
                    std::string_view name) {
  const std::shared_ptr<ir::Graph> graph = checked.clone();
  passes::lower(*graph, layout);
  const Code code = generate_function(*graph, target, cat(name, "_kernel"));
  return cat(code.source, site_table(code, name), "constexpr Variant ", name,
             " = {[](Worker* worker, const abi::Argument* arguments) { ", name,
             "_kernel(worker, arguments); }, ", name, "_sites, ", code.scratch_slots, "};\n\n");
}

std::string entry(const Exported& kernel) {
  std::string parameters;
  std::string given;
  for (size_t i = 0; i < kernel.safe.parameters.size(); ++i) {
    const ir::Parameter& parameter = kernel.safe.parameters[i];
    const passes::Layout::Entry& layout = kernel.layout.parameters[i];
    const std::vector<int> facts = {
        parameter.has_tensors() ? detail::info(parameter.dtype).c_code : -1,
        parameter.rank,
        parameter.kind == Kind::List,
        parameter.ragged,
        kernel.written[i],
        layout.unit_axis,
        layout.shared ? layout.memory : -1};
    parameters += cat("      {", string_literal(parameter.name), ", ", join(facts, ", "), "},\n");
    const std::string name = cat("argument_", i);
    switch (parameter.kind) {
      case Kind::Tensor: given += cat("{", name, ", 1}, "); break;
      case Kind::List: given += cat("{", name, ", ", name, "_count}, "); break;
      case Kind::Scalar:
        given += cat("{nullptr, ", is_float(parameter.dtype) ? "tw::as<int64_t>" : "", "(", name,
                     ")}, ");
        break;
      default: given += "{}, ";
    }
  }
  return cat(
      signature(kernel, [](size_t i, const char* suffix) { return cat("argument_", i, suffix); }),
      " {\n  static constexpr tw::ExportedParameter parameters[] = {\n", parameters,
      "      {}};\n  const tw::CArgument given[] = {", given,
      "{}};\n  return tw::call(parameters, given, ", kernel.safe.parameters.size(),
      ", {tw::as_exported, tw::strided});\n}\n");
}

/// The runtime's own checks, after the facts about element types that they need.
std::string argument_checks() {
  std::string sizes;
  std::string names;
  for (const detail::TypeInfo& type : detail::kTypes) {
    sizes += cat("dtype == ", type.c_code, " ? ", type.bytes, " : ");
    names += cat("dtype == ", type.c_code, " ? \"", type.name, "\" : ");
  }
  return cat("namespace checks {\n\nconstexpr int size_of(int dtype) { return ", sizes,
             "1; }\nconstexpr const char* name_of(int dtype) { return ", names,
             "\"of no known type\"; }\n\n", prelude_file("overlap"), "\n",
             prelude_file("overlap_search"), "\n", prelude_file("argument_checks"),
             "\n}  // namespace checks\n\n");
}

}  // namespace

std::string c_header(const Exported& kernel) {
  check_name(kernel.name);
  const std::vector<ir::Parameter>& parameters = kernel.safe.parameters;
  std::string tensors;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].has_tensors()) continue;
    tensors += cat(" *   ", comment_safe(parameters[i].name), ": ", name_of(parameters[i].dtype),
                   ", rank ", parameters[i].rank, kernel.written[i] ? ", written" : "",
                   output_note(kernel.safe, static_cast<int>(i)), "\n");
  }
  return cat("/* Written by Tilewright, for the target ", kernel.target.name, ". Compile ",
             kernel.name, ".cpp with GCC or Clang:\n *\n *   c++ ", kLanguageFlags, " ",
             kernel.target.flags, " -c ", kernel.name,
             ".cpp\n *\n * and link it with -lm. Add -fopenmp to both steps to use threads. "
             "*/\n\n#pragma once\n\n#include <stdbool.h>\n#include <stdint.h>\n\n",
             prelude_file("tensor"),
             "\n/* Returns NULL, or what went wrong as text that lasts until this thread calls it "
             "again.\n",
             tensors, " */\n#ifdef __cplusplus\nextern \"C\"\n#endif\n",
             signature(kernel,
                       [&](size_t i, const char* suffix) {
                         return cat("/* ", comment_safe(parameters[i].name), suffix, " */");
                       }),
             ";\n");
}

std::string standalone_source(const Exported& kernel) {
  std::string text =
      cat("// Written by Tilewright. The header says how to compile it.\n\n#include \"",
          kernel.name, ".h\"\n\n");
  for (const char* header :
       {"algorithm", "array", "cstdio", "cstdlib", "numeric", "string_view", "tuple"})
    text += cat("#include <", header, ">\n");
  text +=
      "#ifdef _OPENMP\nextern \"C\" int omp_get_max_threads() noexcept;\n#endif\n"
      "\n#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__\n#error \"this kernel must not be "
      "compiled with -ffast-math\"\n#endif\n";
  if (!kernel.target.macro.empty())
    text += cat("#ifndef ", kernel.target.macro, "\n#error \"this kernel needs ",
                kernel.target.flags, "\"\n#endif\n");

  const std::shared_ptr<ir::Graph> checked = with_preconditions(kernel);

  passes::Layout strided = kernel.layout;
  for (passes::Layout::Entry& entry : strided.parameters) entry.unit_axis = 0;
  const std::string variants = cat(variant(*checked, kernel.layout, kernel.target, "as_exported"),
                                   variant(*checked, strided, kernel.target, "strided"));
  return cat(text, "\n", prelude(kernel.safe, kernel.target, variants), argument_checks(),
             prelude_file("standalone"), "\n", variants, "}  // namespace tw\n}  // namespace\n\n",
             entry(kernel));
}

}  // namespace tilewright::cpu
