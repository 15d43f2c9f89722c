#include "backends/cpu/nest.h"

#include <algorithm>

#include "backends/cpu/column_sum.h"
#include "backends/cpu/orderings.h"
#include "backends/cpu/tables.h"
#include "backends/cpu/transposed_reads.h"
#include "backends/cpu/vector_body.h"
#include "ir/arith.h"
#include "passes/passes.h"
#include "support/text.h"

namespace tilewright::cpu {
namespace {

using ir::Node;
using ir::Op;

// A cheap reduction waits on its accumulator unless it has several.
// So does a long chain of arithmetic, unless it is interleaved with others.
constexpr int kCopies = 4;
constexpr int kRegistersPerChain = 8;
constexpr int kCheapBody = 16;
constexpr int kLongestInterleaved = 48;
constexpr int kCacheLine = 64;

std::string combine(const Node* fold, const std::string& a, const std::string& b) {
  return spell(fold->combiner(), fold->dtype, fold->dtype, {a, b});
}

class NestWriter {
 public:
  NestWriter(Writer& out, const Node* nest, const Target& target, const Streamable& streamable)
      : out_(out), nest_(nest), sinks_(nest->blocks[0].nodes), streamable_(streamable) {
    axes_ = ir::nest_axes(*nest->graph, nest->rank());
    if (axes_.empty()) return;
    lanes_ = target.vector_bytes / (needs_wide_lanes(nest, axes_.back()) ? 8 : 4);
    for (const Node* sink : sinks_) {
      if (sink->op == Op::Fold) note_reduction(sink);
      if (const auto sum = ColumnSum::of(sink, nest)) column_sums_.push_back(*sum);
    }
    if (!scans_of(nest).empty()) return;  // they take one vector after another
    transposed_ = TransposedReads::of(nest);
    if (transposed_) return;
    // A sum must not depend on whether a table was ready, as the order of its terms would.
    if (reductions_.empty()) tabulated_ = tabulate(nest, lanes_);
    const int wanted = copies_wanted(target);
    if (nest->shape.back()->range.high >= int64_t{wanted} * lanes_) copies_ = wanted;
  }

  void write() {
    Node* any = ir::is_nonempty(nest_);
    for (const Node* sink : sinks_) {
      if (sink->op != Op::Fold) continue;
      const Reduction* reduction = reduction_of(sink);
      initialise(sink,
                 reduction && reduction->once ? ir::negation(any) : nest_->graph->boolean(true));
    }
    // Reads are hoisted out of inner loops, so an empty nest must not be entered at all.
    out_.reading(out_.guard(any), [&] {
      if (axes_.empty()) return write_point();
      for (ColumnSum& sum : column_sums_) sum.write_before_nest(out_);
      write_axis(0);
      for (const ColumnSum& sum : column_sums_) sum.write_after_nest(out_);
    });
  }

 private:
  /// A Fold along the innermost axis, which is kept in registers.
  struct Reduction {
    const Node* fold;
    size_t from_axis;  ///< Its target is the same throughout this axis and those inside it.
    bool once;         ///< Each element of the target is visited once.
    std::string total = {};
    std::vector<std::string> accumulators = {};
  };

  int copies_wanted(const Target& target) const {
    if (!tabulated_.tables.empty()) return kCopies;
    const int cost = passes::cost_per_point(nest_);
    if (cost > kCheapBody) {
      const bool interleaves = reductions_.empty() && cost <= kLongestInterleaved;
      return interleaves ? target.registers / kRegistersPerChain : 1;
    }
    // Where no tail is left over, unrolling a cheap body costs the C++ compiler little.
    const bool divides =
        ir::constant_value(nest_->shape.back()).value_or(1) % (int64_t{kCopies} * lanes_) == 0;
    return divides || !reductions_.empty() ? kCopies : 1;
  }

  /// Whether the body does so little that the loop's own branch would limit its speed.
  bool is_copy() const {
    return sinks_.size() == 1 && sinks_[0]->op == Op::Write &&
           sinks_[0]->stored()->op == Op::Read && nest_->rank() == 1 && tabulated_.tables.empty();
  }

  void note_reduction(const Node* fold) {
    const auto moves_target = [&](Node* axis) { return ir::varies_with(fold->offset(), axis); };
    const auto end = std::find_if(axes_.rbegin(), axes_.rend(), moves_target).base();
    if (end == axes_.end()) return;
    reductions_.push_back({fold, static_cast<size_t>(end - axes_.begin()),
                           std::all_of(axes_.begin(), end, moves_target)});
  }

  const Reduction* reduction_of(const Node* sink) const {
    for (const Reduction& reduction : reductions_) {
      if (reduction.fold == sink) return &reduction;
    }
    return nullptr;
  }

  void initialise(const Node* fold, const Node* condition) {
    if (ir::is_constant(condition, false)) return;
    const Node* count = ir::product(*nest_->graph, fold->memory()->shape);
    out_.line(cat(out_.guard(condition), "fill(", out_.scalar(fold->memory()), ", ",
                  out_.scalar(count), ", ", identity_of(fold), ");"));
  }

  void fold_into_memory(const Node* fold, const std::string& value, bool once) {
    const std::string to = out_.address(fold);
    out_.line(
        cat("write(", to, ", ", once ? value : combine(fold, cat("read(", to, ")"), value), ");"));
  }

  // A nest without axes has one sink.
  void write_point() {
    const Node* sink = sinks_[0];
    if (sink->op == Op::Fold) return fold_into_memory(sink, out_.scalar(sink->stored()), false);
    if (sink->op == Op::Check) {
      std::string values;
      for (const Node* value : sink->values()) values += ", " + out_.scalar(value);
      return out_.block(cat("if (__builtin_expect(!", out_.scalar(sink->condition()), ", false))"),
                        [&] {
                          out_.line(cat("report(worker, ", out_.site(sink), values, ");"));
                          if (sink->is_fatal()) out_.line("return;");
                        });
    }
    const std::string guard = out_.guard(sink->mask());
    if (is_private(sink->update())) {
      const std::string operands = out_.list(ir::Nodes{sink->offset(), sink->stored()});
      return out_.line(cat(guard, out_.private_sums.at(sink->memory()), "->add(", operands, ");"));
    }
    const std::string to = out_.address(sink);
    out_.line(cat(guard, source::function_for(sink->update()), "(", to, ", ",
                  out_.scalar(sink->stored()), ");"));
  }

  void write_axis(size_t axis) {
    for (Reduction& reduction : reductions_) {
      if (reduction.from_axis != axis) continue;
      const Node* fold = reduction.fold;
      reduction.total = out_.fresh_name("total");
      out_.line(cat(is_float_sum(reduction) ? "f64" : value_type(fold->dtype), " ", reduction.total,
                    " = ", identity_of(fold), ";"));
    }
    const std::string extent = out_.scalar(nest_->shape[axis]);
    const std::string i = out_.fresh_name("i");
    if (transposed_ && transposed_->axis() == static_cast<int>(axis)) {
      out_.block(cat("for (i64 ", i, " = 0; ", i, " < ", extent, "; ", i, " += ", lanes_, ")"),
                 [&] {
                   transposed_->start_at(out_, i);
                   write_axis(axis + 1);
                 });
    } else if (axis + 1 < axes_.size()) {
      out_.block(cat("for (i64 ", i, " = 0; ", i, " < ", extent, "; ++", i, ")"), [&] {
        out_.bind(axes_[axis], i);
        write_axis(axis + 1);
        for (const ColumnSum& sum : column_sums_)
          sum.write_after_step(out_, static_cast<int>(axis));
      });
    } else {
      write_innermost(i, extent);
    }
    for (const Reduction& reduction : reductions_) {
      if (reduction.from_axis != axis) continue;
      const std::string total = cat(value_type(reduction.fold->dtype), "(", reduction.total, ")");
      fold_into_memory(reduction.fold, total, reduction.once);
    }
  }

  static bool is_float_sum(const Reduction& reduction) {
    return reduction.fold->combiner() == Op::Add && is_float(reduction.fold->dtype);
  }

  void write_innermost(const std::string& i, const std::string& extent) {
    out_.line(cat("i64 ", i, " = 0;"));
    declare_scans(out_, nest_, lanes_);
    const auto may_stream = [&](const Node* sink) {
      return sink->op != Op::Check && streamable_.contains(sink->memory());
    };
    const auto fills_a_line = [&](const Node* sink) {
      return lanes_ * size_of(sink->memory()->dtype) == kCacheLine;
    };
    // Ordinary stores to the many rows of a square would compete for one cache set.
    const bool any_row_pays = transposed_ && std::ranges::all_of(sinks_, fills_a_line);
    if (std::ranges::any_of(sinks_, may_stream))
      streams_ = out_.declare("Streams", "streams",
                              any_row_pays ? "{worker}" : cat("{worker, ", extent, "}"));
    const int64_t block = int64_t{kTermsPerBlock} * copies_ * lanes_;
    if (nest_->shape.back()->range.high <= block ||
        std::none_of(reductions_.begin(), reductions_.end(), is_float_sum)) {
      return write_vectors(i, extent);
    }
    out_.block(cat("while (", i, " < ", extent, ")"), [&] {
      write_vectors(i, out_.declare("i64", "end", cat("min(", i, " + ", block, ", ", extent, ")")));
    });
  }

  void write_vectors(const std::string& i, const std::string& end) {
    for (Reduction& reduction : reductions_) {
      reduction.accumulators.clear();
      for (int copy = 0; copy < copies_; ++copy) {
        out_.line(cat("auto ", reduction.accumulators.emplace_back(out_.fresh_name("sum")),
                      " = splat<", lanes_, ">(", identity_of(reduction.fold), ");"));
      }
    }
    const int step = copies_ * lanes_;
    const Node* extent = nest_->shape.back();
    const bool looks_up = !tabulated_.tables.empty();
    if (extent->range.high >= step) {
      const std::string has_room = cat(i, " + ", step, " <= ", end);
      std::string prefix;
      if (looks_up) prefix = cat("if (", has_room, declare_tables(), ") ");
      if (copies_ == 1 && is_copy()) prefix = cat("_Pragma(\"GCC unroll ", kCopies, "\") ");
      out_.block(cat(prefix, "for (; ", has_room, "; ", i, " += ", step, ")"),
                 [&] { write_body(looks_up ? tabulated_.sinks : sinks_, i, copies_, ""); });
    }
    if (looks_up || ir::constant_value(extent).value_or(1) % step != 0) {
      out_.block(cat("for (; ", i, " < ", end, "; ", i, " += ", lanes_, ")"), [&] {
        write_body(
            sinks_, i, 1,
            out_.declare("i32", "count", cat("min<i64>(", end, " - ", i, ", ", lanes_, ")")));
      });
    }
    for (const Reduction& reduction : reductions_) {
      const Node* fold = reduction.fold;
      std::vector<std::string> parts = reduction.accumulators;
      for (; parts.size() > 1; parts.erase(parts.begin(), parts.begin() + 2)) {
        parts.push_back("(" + combine(fold, parts[0], parts[1]) + ")");
      }
      const std::string across = cat("reduce(", parts[0], ", [](auto a, auto b) { return ",
                                     combine(fold, "a", "b"), "; })");
      out_.line(cat(reduction.total, " = ", combine(fold, reduction.total, across), ";"));
    }
  }

  /// Returns " && " and a test for each table, which passes once the table has been filled.
  std::string declare_tables() {
    std::string tests;
    for (const Table& table : tabulated_.tables) {
      const std::string name = out_.fresh_name("table");
      out_.line(cat("static Table<", storage_type(table.input->dtype), ", ",
                    storage_type(table.result->dtype), ", ", lanes_, "> ", name, ";"));
      out_.bind(table.memory, name);
      const std::string function = out_.braced([&] {
        VectorBody body(out_, axes_.back(), lanes_, "", {streamable_, streams_});
        body.bind(table.input, "input");
        out_.line(cat("return ", body.vector(table.result), ";"));
      });
      tests += cat(" && ", name, ".is_ready([=](auto input) ", function, ")");
    }
    return tests;
  }

  /// `copies` vectors from `first`, of which only `count` lanes are inside if that is given.
  void write_body(const ir::Nodes& sinks, const std::string& first, int copies,
                  const std::string& count) {
    out_.bind(axes_.back(), first);
    const auto write = [&](const VectorBody::Names& loaded) {
      write_sinks(sinks, copies, count, loaded);
    };
    transposed_ ? transposed_->for_each_row(out_, lanes_, count, write) : write({});
  }

  void write_sinks(const ir::Nodes& sinks, int copies, const std::string& count,
                   const VectorBody::Names& loaded) {
    Node* axis = axes_.back();
    std::vector<ir::Substitution> shifts(copies);
    for (int copy = 0; copy < copies; ++copy) shifts[copy].bind(axis, ir::add(axis, copy * lanes_));
    VectorBody body(out_, axis, lanes_, count, {streamable_, streams_});
    for (const auto& [read, name] : loaded) body.bind(read, name);
    std::vector<Node*> shifted;
    for (const Node* sink : sinks) {
      for (ir::Substitution& shift : shifts) {
        Node copy = *sink;
        copy.args = shift(sink->args);
        shifted.push_back(nest_->graph->add(std::move(copy), sink->scope));
      }
    }
    body.find_pairs(shifted);
    for (size_t i = 0; i < shifted.size(); ++i) {
      if (i % copies == 0) body.interleave(sinks[i / copies], shifts);
      body.prepare(shifted[i]);
    }
    for (size_t i = 0; i < sinks.size() * copies; ++i) {
      // In the order of the points, where two of them write one address.
      const size_t copy = i / sinks.size();
      const size_t position = i % sinks.size();
      const Node* sink = shifted[position * copies + copy];
      if (sink->op == Op::Prefetch &&
          copy * lanes_ * size_of(sink->memory()->dtype) % kCacheLine != 0)
        continue;
      const Reduction* reduction = reduction_of(sinks[position]);
      reduction ? body.accumulate(sink, reduction->accumulators[copy]) : body.perform(sink);
    }
  }

  Writer& out_;
  const Node* nest_;
  const ir::Nodes& sinks_;
  const Streamable& streamable_;
  ir::Nodes axes_;
  std::vector<Reduction> reductions_;
  std::vector<ColumnSum> column_sums_;
  Tabulated tabulated_;
  std::optional<TransposedReads> transposed_;
  std::string streams_;
  int lanes_ = 1;
  int copies_ = 1;
};

}  // namespace

void write_nest(Writer& out, const Node* nest, const Target& target, const Streamable& streamable) {
  NestWriter(out, nest, target, streamable).write();
}

}  // namespace tilewright::cpu
