// The loops of a nest. The axes that its folds keep are outermost, and every thread takes the same
// number of steps along them, because all must meet to combine their totals.

#include "backends/cuda/nest.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/barriers.h"
#include "backends/cuda/scatter.h"
#include "passes/bounds.h"
#include "support/text.h"

namespace tilewright::cuda {
namespace {

using ir::Node;
using ir::Op;

// A thread keeps several loads in flight, which hides their latency.
constexpr int64_t kBytesInFlight = 64;
constexpr int64_t kMostPacksInFlight = 4;
constexpr int64_t kMostUnrolledPoints = 16;
// A thread adds at most this many floats one after another, which bounds the error of a sum.
constexpr int64_t kTermsPerBlock = 256;

void write_point(const Context& context, const Node* nest) {
  Writer& out = context.out;
  const Node* sink = nest->blocks[0].nodes[0];
  out.reading(runs_on_one_thread(nest, context.stage) ? "if (thread == 0)" : "", [&] {
    if (sink->op == Op::Write) return out.line(write_of(out, sink));
    if (sink->op == Op::Fold) {
      const std::string value = combine(sink, identity_of(sink), out.scalar(sink->stored()));
      return out.line(cat("write(", out.scalar(sink->memory()), ", ", value, ");"));
    }
    out.block(cat("if (!", out.scalar(sink->condition()), ")"), [&] {
      out.line("if (thread == 0) " + out.report(sink));
      if (sink->is_fatal()) out.line("goto stop;");
    });
  });
}

class NestWriter {
 public:
  NestWriter(const Context& context, const Node* nest)
      : out_(context.out),
        stage_(context.stage),
        assumptions_(context.assumptions),
        nest_(nest),
        graph_(*nest->graph),
        threads_(stage_.layout_of(nest)),
        points_(context, nest),
        inner_(nest->rank() - 1),
        positions_(nest->rank()),
        steps_(nest->rank()) {
    for (Node* sink : nest->blocks[0].nodes) {
      if (sink->op == Op::Fold) folds_.push_back(sink);
    }
    if (!folds_.empty()) kept_ = passes::moving_axes(folds_[0]);
  }

  void write() {
    const ir::Block& sinks = nest_->blocks[0];
    Node* any = ir::is_nonempty(nest_);
    // Reads are hoisted out of inner loops, so an empty nest must not be entered at all.
    out_.reading(out_.guard(any), [&] {
      if (contains(sinks, [](const Node* sink) { return sink->op == Op::Check; }))
        out_.line("bool failed = false;");
      write_kept_axes(0, out_.scalar(threads_.active));
      if (contains(sinks, &Node::is_fatal)) out_.line("if (device::barrier_or(failed)) goto stop;");
    });
    if (ir::is_constant(any, true)) return;
    for (const Node* fold : folds_) out_.line(cat("if (!", out_.scalar(any), ") ", clear(fold)));
  }

 private:
  bool is_kept(int axis) const { return kept_ >> axis & 1; }
  bool is_in_registers(const Node* fold) const {
    return stage_.space_of(fold->memory()) == MemorySpace::Registers;
  }
  bool is_private(const Node* fold) const {
    return stage_.space_of(fold->memory()) == MemorySpace::Private;
  }
  std::string extent(int axis) { return out_.scalar(nest_->shape[axis]); }
  std::string inside(int axis) { return cat(positions_[axis], " < ", extent(axis)); }
  void bind(int axis) { out_.bind(ir::nest_axis(graph_, axis), positions_[axis]); }

  std::string clear(const Node* fold) {
    const std::string memory = out_.scalar(fold->memory());
    if (is_private(fold)) return cat("write(", memory, ", ", identity_of(fold), ");");
    if (is_in_registers(fold))
      return cat("UNROLLED for (auto& each : ", memory, ") each = ", identity_of(fold), ";");
    const std::string count = out_.scalar(ir::product(graph_, fold->memory()->shape));
    return cat("fill<", stage_.threads, ">(", memory, ", ", count, ", ", identity_of(fold), ");");
  }

  /// Whether a thread may get so many terms that it must add them in blocks.
  bool is_long_sum(const Node* fold) const {
    Node* terms = graph_.integer(1);
    for (int axis = 0; axis <= inner_; ++axis) {
      if (!is_kept(axis)) terms = ir::mul(terms, nest_->shape[axis]);
    }
    return fold->combiner() == Op::Add && is_float(fold->dtype) && !threads_.is_fixed() &&
           terms->range.high > kTermsPerBlock;
  }

  /// How many totals a thread keeps for each fold.
  int totals_per_fold() const { return is_kept(inner_) ? threads_.pack() : 1; }

  std::string for_each_total() const {
    return totals_per_fold() > 1 ? cat("UNROLLED for (int l = 0; l < ", totals_per_fold(), "; ++l)")
                                 : "";
  }

  bool has_long_sum() const {
    return std::ranges::any_of(folds_, [&](const Node* fold) { return is_long_sum(fold); });
  }

  void end_blocks_if(const std::string& condition) {
    out_.block(cat("if (", condition, ") ", for_each_total()), [&] {
      for (const Node* fold : folds_) {
        const std::string& total = points_.totals[fold];
        if (is_long_sum(fold)) out_.line(cat("end_block(long_", total, ", ", total, ");"));
      }
    });
  }

  /// Takes `count` steps at a time along an axis, from `begin` until all threads have passed `end`.
  /// Registers have no address, so their loops are unrolled in full.
  void walk(int axis, int count, const std::string& begin, const std::string& end,
            const std::function<void()>& fill) {
    const ThreadLayout::Axis& along = threads_.axes[axis];
    const std::string stride = out_.scalar(along.stride);
    const std::string first = out_.scalar(along.first);
    const bool fixed = threads_.is_fixed();
    const std::string& step = steps_[axis] = out_.fresh_name(fixed ? "step" : "base");
    const bool unrolled =
        points_.uses_registers() || nest_->is_copy() ||
        (threads_.points() <= kMostUnrolledPoints &&
         threads_.points() / threads_.pack() * points_.bytes_loaded() <= kBytesInFlight);
    const char* type =
        nest_->shape[axis]->range.high <= passes::Assumptions::kNarrow ? "i32 " : "i64 ";
    const std::string header =
        fixed ? cat(unrolled ? "UNROLLED" : "ROLLED", " for (int ", step, " = 0; ", step, " < ",
                    along.steps, "; ", step, " += ", count, ")")
              : cat("ROLLED for (", type, step, " = ", begin, "; ", step, " < ", end, "; ", step,
                    " += ", out_.scalar(ir::mul(along.stride, count)), ")");
    out_.block(header, [&] {
      positions_[axis] =
          out_.declare("i64", "i", cat(step, fixed ? " * " + stride : "", " + ", first));
      fill();
    });
  }

  /// The present pack, or with `in_batch` the one `u` steps later.
  PointWriter::Pack pack(bool in_batch) {
    const std::string stride = out_.scalar(threads_.axes[inner_].stride);
    PointWriter::Pack pack = {
        positions_[inner_], cat(steps_[inner_], threads_.is_fixed() ? " * " + stride : ""), steps_};
    if (!in_batch) return pack;
    pack.position += " + u * " + stride;
    pack.advance += " + u * " + stride;
    pack.steps.back() += " + u";
    return pack;
  }

  void write_kept_axes(int axis, const std::string& active) {
    if (axis > inner_) return write_totals(active);
    if (!is_kept(axis)) return write_kept_axes(axis + 1, active);
    walk(axis, 1, "0", extent(axis), [&] {
      write_kept_axes(axis + 1,
                      points_.stays_in_registers() ? active : cat(active, " && ", inside(axis)));
    });
  }

  void write_totals(const std::string& active) {
    const int count = totals_per_fold();
    for (const Node* fold : folds_) {
      const std::string name = out_.fresh_name("total");
      points_.totals[fold] = count > 1 ? name + "[l]" : name;
      const std::string start = join(std::vector(count, identity_of(fold)), ", ");
      const std::string declarator =
          name + (count > 1 ? cat("[] = {", start, "};") : cat(" = ", start, ";"));
      out_.line(cat(value_type(fold->dtype), " ", declarator));
      if (!is_long_sum(fold)) continue;
      out_.line(cat(value_type(fold->dtype), " long_", declarator));
      if (step_count_.empty() && is_kept(inner_))
        out_.line(cat("u32 ", step_count_ = out_.fresh_name("steps"), " = 0;"));
    }
    out_.block(cat("if (", active, ")"), [&] {
      for (int axis = 0; axis < inner_; ++axis) {
        if (is_kept(axis)) bind(axis);
      }
      write_other_axes(0);
    });
    if (folds_.empty()) return;
    out_.block(for_each_total(), [&] {
      if (count > 1) positions_[inner_] = out_.declare("i64", "i", positions_[inner_] + " + l");
      for (int axis = 0; axis <= inner_; ++axis) {
        if (is_kept(axis)) bind(axis);
      }
      for (const Node* fold : folds_)
        write_result(fold, count > 1 ? cat(active, " && ", inside(inner_)) : active);
    });
  }

  void write_result(const Node* fold, const std::string& active) {
    Node* among = graph_.integer(is_private(fold) ? (stage_.threads - 1) & ~threads_.replicas : 0);
    for (int axis = 0; axis <= inner_ && !is_private(fold); ++axis) {
      if (!is_kept(axis)) among = ir::add(among, threads_.axes[axis].bits);
    }
    const std::string& own = points_.totals[fold];
    const std::string type = value_type(fold->dtype);
    const std::string bits = out_.scalar(among);
    const std::string total = out_.declare(
        type, "s",
        cat("fold_across<", stage_.threads, ">(",
            is_long_sum(fold) ? combine(fold, "long_" + own, own) : own, ", ", bits, ", [](", type,
            " a, ", type, " b) -> ", type, " { return ", combine(fold, "a", "b"), "; })"));
    if (is_in_registers(fold))
      return out_.line(cat(points_.register_of(fold, pack(false)), " = ", total, ";"));
    const std::string memory = out_.scalar(fold->memory());
    const std::string others = out_.scalar(ir::add(among, threads_.replicas));
    out_.line(cat(is_private(fold) ? "" : cat("if (", active, " && (thread & ", others, ") == 0) "),
                  "write(", memory, " + ", out_.scalar(fold->offset()), ", ", total, ");"));
  }

  void write_other_axes(int axis) {
    if (axis == inner_) {
      points_.start_row(pack(false));
      return is_kept(inner_) ? write_one_pack() : write_row();
    }
    if (is_kept(axis)) return write_other_axes(axis + 1);
    walk(axis, 1, "0", extent(axis), [&] {
      out_.block(points_.stays_in_registers() ? "" : cat("if (", inside(axis), ")"), [&] {
        bind(axis);
        write_other_axes(axis + 1);
      });
    });
  }

  /// Where the whole, aligned packs of the present row end.
  std::string end_of_packs() {
    const std::string aligned = points_.row_is_aligned();
    const bool divides = assumptions_.is_multiple(nest_->shape[inner_], threads_.pack());
    const std::string end = divides ? extent(inner_) : cat(extent(inner_), " & -", threads_.pack());
    if (divides && aligned.empty()) return end;
    return out_.declare("i64", "whole", aligned.empty() ? end : cat(aligned, " ? ", end, " : 0"));
  }

  void write_rest(const std::string& whole) {
    if (points_.stays_in_registers()) return points_.write_all(pack(false), kept_);
    out_.block(whole.empty() ? "" : cat("if (", positions_[inner_], " >= ", whole, ")"),
               [&] { points_.write_singly(pack(false), extent(inner_)); });
  }

  void write_one_pack() {
    const std::string whole = points_.has_wide_accesses() ? end_of_packs() : "";
    if (!whole.empty()) points_.write_packs(pack(false), 1, whole);
    if (whole != extent(inner_)) write_rest(whole);
    if (has_long_sum()) end_blocks_if(cat("++", step_count_, " % ", kTermsPerBlock, " == 0"));
  }

  int packs_in_flight() const {
    int64_t count = std::clamp<int64_t>(
        kBytesInFlight / std::max<int64_t>(points_.bytes_loaded(), 1), 1, kMostPacksInFlight);
    count = static_cast<int64_t>(std::bit_floor<uint64_t>(count));
    while (threads_.is_fixed() && threads_.axes[inner_].steps % count != 0) --count;
    return static_cast<int>(count);
  }

  void write_row() {
    // The thread's packs from `from` on. A block of terms starts at the same ones however the row
    // is aligned.
    const auto walk_row = [&](int count, const std::string& from, const std::string& end,
                              const std::function<void()>& fill) {
      Node* stride = threads_.axes[inner_].stride;
      walk(inner_, count, from == "0" ? from : cat(from, " & -", out_.scalar(stride)), end, [&] {
        if (has_long_sum()) {
          const std::string period = out_.scalar(ir::mul(stride, kTermsPerBlock / threads_.pack()));
          end_blocks_if(cat("(", steps_[inner_], " & (", period, " - 1)) == 0 && ",
                            positions_[inner_], " >= ", from, " && ", positions_[inner_], " < ",
                            end));
        }
        fill();
      });
    };
    if (!points_.has_wide_accesses())
      return walk_row(1, "0", extent(inner_), [&] { write_rest(""); });
    const std::string whole = end_of_packs();
    const int count = packs_in_flight();
    walk_row(count, "0", whole, [&] { points_.write_packs(pack(true), count, whole); });
    if (whole == extent(inner_)) return;
    out_.block(cat("if (", whole, " < ", extent(inner_), ")"),
               [&] { walk_row(1, whole, extent(inner_), [&] { write_rest(whole); }); });
  }

  Writer& out_;
  const Stage& stage_;
  passes::Assumptions& assumptions_;
  const Node* nest_;
  ir::Graph& graph_;
  const ThreadLayout& threads_;
  PointWriter points_;
  int inner_;
  ir::Nodes folds_;
  unsigned kept_ = 0;
  std::vector<std::string> positions_;
  std::vector<std::string> steps_;
  std::string step_count_;  ///< The name of a counter, if a sum down columns is long.
};

}  // namespace

void write_nest(const Context& context, const Node* nest) {
  if (scatters_in_turns(nest)) return write_scatter(context, nest);
  nest->rank() == 0 ? write_point(context, nest) : NestWriter(context, nest).write();
}

}  // namespace tilewright::cuda
