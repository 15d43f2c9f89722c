#pragma once

// Every pass, and the order in which they run.

#include <unordered_set>
#include <vector>

#include "ir/graph.h"

namespace tilewright::passes {

/// A tile of more elements does not fit in the registers of a GPU's block.
inline constexpr int64_t kMostInRegisters = 1 << 14;

/// A condition on the arguments, without which the kernel is not launched.
struct Precondition {
  ir::Node* holds;
  ir::Node* check;  ///< A Check whose place, text and values explain a failure.
};

/// How the tensors of one call lie in memory, as far as the generated code depends on it.
struct Layout {
  struct Entry {
    int unit_axis = -1;   ///< An axis of stride 1, as a negative number, or 0 if there is none.
    int memory = 0;       ///< The first parameter that may be the same tensor.
    bool shared = false;  ///< The tensor is written under one name and used under another.

    bool operator==(const Entry&) const = default;
  };
  std::vector<Entry> parameters;

  bool may_alias(const ir::Node* a, const ir::Node* b) const;

  /// The coordinate of a Load or a Store along the axis of stride 1, or null.
  ir::Node* unit_coordinate(const ir::Node* access) const;
};

/// The tensors that some statements write, under any of their names.
class WrittenTensors {
 public:
  WrittenTensors(const ir::Block& block, const Layout& layout);

  /// Whether `memory` is a tensor, and not one of them.
  bool leave_constant(const ir::Node* memory) const;

 private:
  const Layout& layout_;
  std::unordered_set<int> memories_;  ///< Each one's Layout::Entry::memory.
};

class Assumptions;

enum class Processor : uint8_t { Cpu, Gpu };

/// For each loop that leaves its tile size open, in the kernel's order, a power of two to multiply
/// the compiler's choice by.
using TileScales = std::vector<int>;

/// Runs the passes that depend only on the argument types. Afterwards no access can be out of
/// range, provided that the preconditions hold.
std::vector<Precondition> make_safe(ir::Graph& graph, const TileScales& scales = {});

/// Runs the rest, which turn a safe kernel's tiles into nests of scalar operations. That is for the
/// CPU, unless the assumptions of a variant for a `gpu` are given.
void lower(ir::Graph& graph, const Layout& layout, Assumptions* gpu = nullptr);

/// The IR of a kernel as its author wrote it, after each run of the pass `name`, or of "all".
std::string text_after(std::string_view name, const ir::Graph& written, const TileScales& scales,
                       const Layout& layout, Assumptions* gpu);

/// Turns scratch and queues into plain buffers, and copies into loads and stores. Two operations
/// remain: Push closes a group of inbound copies, and Barrier waits until at most its input's
/// number of groups are pending.
void expand_staging(ir::Graph& graph);

/// Drops Push and Barrier, for a processor on which a copy happens at once.
void drop_waits(ir::Graph& graph);

/// Drops probes, values that nothing uses or that loops only carry, and buffers that nothing reads.
void remove_dead_code(ir::Graph& graph);

/// Gives each TileSize a value that follows from the shapes alone, never from the thread count.
void choose_tile_sizes(ir::Graph& graph, const TileScales& scales);

/// The TileSize nodes, in the order of their loops.
ir::Nodes open_tile_sizes(const ir::Graph& graph);

/// Moves to the launch each check and each access's bounds that follow from the arguments. Masks
/// the other accesses, and has them report lanes that are out of range.
std::vector<Precondition> guard_accesses(ir::Graph& graph);

/// Has each loop that takes its last tile first count upwards, and compute its tile from that.
void lower_descending_loops(ir::Graph& graph);

/// Makes a tile that is added to a product the accumulator of its Dot.
void fuse_dots(ir::Graph& graph);

/// Keeps the values that loops carry, and that branches yield, in buffers.
void lower_carried_values(ir::Graph& graph);

/// Turns nested parallel loops into one loop over the innermost iterations, after a loop that
/// counts them. It needs carried values in buffers.
void flatten_ragged_loops(ir::Graph& graph);

/// Merges the iterations of a loop whose tiles are too narrow along the contiguous axis, or too
/// small for a product, where the kernel cannot tell.
void widen_tiles(ir::Graph& graph, const Layout& layout);

/// Gives a GPU's product a larger tile and shorter steps, if the kernel does not depend on them.
void retile_products(ir::Graph& graph, Assumptions& assumptions);

/// Bounds the extents of tiles by their size classes.
void specialise_sizes(ir::Graph& graph, Assumptions& assumptions);

/// Drops the checks and the masks that every iteration of a variant passes.
void prove_checks(ir::Graph& graph, Assumptions& assumptions);

/// Has the users of a block's equal loads share the first one.
void merge_loads(ir::Graph& graph, const Layout& layout);

/// The stores of `accumulate` in a top-level statement that add to private sums, which reach their
/// tensors when it ends. In a parallel loop, that is every such store. Elsewhere it is those that
/// would round an element more than once, if the statement makes no other use of their tensor.
ir::Nodes private_accumulations(ir::Node* statement, const Layout& layout);

/// Splits each parallel loop that accumulates into groups of iterations; any other statement is one
/// group. Each group adds to sums of its own, which are then added up in order. On a GPU they are
/// buffers, and a second loop adds them up. On the CPU the generator does all that. If a GPU has
/// room for too few groups, its iterations share sums that no order can change.
void privatise_accumulators(ir::Graph& graph, const Layout& layout, Assumptions* gpu);

/// Gives each Dot the operands that the processor's matrix product takes. A Dot that is only stored
/// is computed in place.
void legalise_dots(ir::Graph& graph, const Layout& layout, Processor processor);

/// Whether both operands of a Dot are 16-bit floats of one type, or were converted from it.
bool suits_tensor_cores(const ir::Node* dot);

/// Has a product that may have very few rows test for that, and then take a row at a time.
void specialise_thin_dots(ir::Graph& graph, const Layout& layout);

/// The tiles that must be kept in memory. The others are computed where they are used.
std::unordered_set<const ir::Node*> plan_scratch(const ir::Graph& graph, const Layout& layout,
                                                 Processor processor);

/// The axis of a nest with these `extents` along which `sink` is best vectorised.
int choose_vector_axis(const ir::Nodes& extents, const ir::Node& sink);

/// Replaces tiles by one Nest for each store, check and tile kept in memory.
void lower_to_nests(ir::Graph& graph, const Layout& layout, Assumptions* gpu);

/// Has a GPU's loop copy the operands of its products from memory some iterations ahead, and those
/// that do not change just once.
void pipeline_operands(ir::Graph& graph, const Layout& layout, const Assumptions& assumptions);

/// Merges nests of one shape, passing values from one to the next in registers.
void fuse_nests(ir::Graph& graph, const Layout& layout);

/// Splits nests until the folds of each run along the same axes, and each scatter is alone.
void separate_sinks(ir::Graph& graph);

/// Has the nests that compute on one tile fetch the next, and the lines that they will write.
void prefetch_tiles(ir::Graph& graph);

/// Gives each parallel loop a rough count of its operations, so that small ones stay on one thread.
void estimate_work(ir::Graph& graph);

/// Roughly how many vector instructions one point of a nest takes.
int cost_per_point(const ir::Node* nest);

/// Whether the parameters that `shared` picks may all be one tensor: in each parallel loop that
/// writes it, every iteration provably touches only a part of its own.
bool iterations_own_their_parts(const ir::Graph& graph, const std::function<bool(int64_t)>& shared);

}  // namespace tilewright::passes
