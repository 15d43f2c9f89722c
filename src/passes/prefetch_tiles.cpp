// A tile is read from memory in one nest, worked on in cache by the next, and written by the last.
// Memory would then be idle while the core computes, so the computing nests prefetch the next tile.

#include <algorithm>
#include <map>
#include <set>

#include "passes/bounds.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

constexpr int64_t kMostElementsAhead = 1 << 16;  // more would evict the tile that is in use
constexpr size_t kMostStreams = 64;              // and so would more tiles
constexpr int kHidesLatency = 16;  // a lone nest that costs less relies on the hardware

/// Whether `access` runs through a tensor in order, at addresses that the loop indices fix.
bool is_stream(const Node* access, const Node* nest) {
  if (access->memory()->op != Op::Tensor || is_private(access->update())) return false;
  const auto uses_data = [](const Node* node) {
    return node->uses(Op::Read) || node->uses(Op::Let);
  };
  if (uses_data(access->offset()) || uses_data(access->memory())) return false;
  const Node* step = slope(access->offset(), nest_axis(*nest->graph, nest->rank() - 1));
  return step && is_constant(step, 1);
}

struct Fetch {
  Node* nest;
  Node* memory;
  Node* offset;
};

/// Whether one nest's addresses make sense in the other. Through a queue, equal lengths do not look
/// equal, and a wrong guess costs little.
bool have_like_shapes(const Node* a, const Node* b) {
  if (a->shape == b->shape) return true;
  return a->rank() == 1 && b->rank() == 1 && !(a->shape[0]->uniform && b->shape[0]->uniform);
}

/// The offset of `access` as it would be in the first tensor of its list.
Node* offset_in_first_member(const Node* access) {
  Node* memory = access->memory();
  if (memory->args.empty()) return access->offset();
  Graph& graph = *memory->graph;
  Substitution in_first;
  in_first.bind(memory, graph.parameter(Op::Tensor, memory->parameter(), graph.integer(0)));
  return in_first(access->offset());
}

class Prefetcher {
 public:
  explicit Prefetcher(const Block& body) { visit(body); }

  const std::vector<Fetch>& fetches() const { return fetches_; }

 private:
  void visit(const Block& block) {
    for (Node* node : block.nodes) {
      const bool counts = node->op == Op::Parallel || node->op == Op::For;
      if (counts) {
        loops_.push_back(node->indices().back());
        for (const Nodes& nests : groups_in(node->blocks[0])) prefetch_among(nests);
      }
      for (const Block& inner : node->blocks) visit(inner);
      if (counts) loops_.pop_back();
    }
  }

  struct Stream {
    const Node* access;
    size_t nest;  ///< The first that touches it.
    Node* index;  ///< Of the loop whose next iteration it is fetched for.
  };

  static std::vector<Nodes> groups_in(const Block& block) {
    std::vector<Nodes> groups;
    for (Node* node : block.nodes) {
      if (node->op != Op::Nest || node->rank() == 0) continue;
      const auto alike = std::find_if(groups.begin(), groups.end(), [&](const Nodes& nests) {
        return have_like_shapes(nests[0], node);
      });
      (alike == groups.end() ? groups.emplace_back() : *alike).push_back(node);
    }
    return groups;
  }

  /// The index of the loop whose next iteration is prefetched. A loop along the tensors of a list
  /// is preferred to a loop from one tensor to the next, whose last iteration has nothing to
  /// prefetch.
  Node* advancing_index(const Node* access) const {
    Node* place = offset_in_first_member(access);
    if (varies_with(place, loops_.back())) return loops_.back();
    if (parameter_of(access->memory()).kind != Parameter::Kind::List) return nullptr;
    const auto along = std::find_if(loops_.rbegin(), loops_.rend(),
                                    [&](const Node* index) { return varies_with(place, index); });
    if (along != loops_.rend()) return *along;
    return varies_with(access->memory(), loops_.back()) ? loops_.back() : nullptr;
  }

  std::vector<Stream> streams_in(const Nodes& nests) const {
    std::vector<Stream> streams;
    std::set<std::pair<Node*, Node*>> seen;
    for (size_t i = 0; i < nests.size(); ++i) {
      const auto note = [&](Node* access) {
        if ((access->op != Op::Read && access->op != Op::Write) || !is_stream(access, nests[i]))
          return;
        Node* index = advancing_index(access);
        if (index && seen.emplace(access->memory(), access->offset()).second)
          streams.push_back({access, i, index});
      };
      for (Node* sink : nests[i]->blocks[0].nodes) {
        for (Node* operand : sink->args) walk_uses(operand, Op::Read, note);
        note(sink);
      }
    }
    return streams;
  }

  /// `nests` have like shapes, and are in the body of the innermost open loop.
  void prefetch_among(const Nodes& nests) {
    Graph& graph = *nests[0]->graph;
    // The first nest has less time to spare, since it waits for whatever has not arrived.
    const auto slack = [&](const Node* nest) {
      return cost_per_point(nest) * (nest == nests[0] ? 1 : 2);
    };
    Node* busiest =
        *std::max_element(nests.begin(), nests.end(),
                          [&](const Node* a, const Node* b) { return slack(a) < slack(b); });
    const bool hardware_suffices = nests.size() == 1 && cost_per_point(busiest) < kHidesLatency;
    const auto fits = [&](const Node* nest) {
      return less_equal(product(graph, nest->shape), graph.integer(kMostElementsAhead));
    };

    const std::vector<Stream> streams = streams_in(nests);
    if (streams.size() > kMostStreams) return;
    for (const auto& [access, nest, index] : streams) {
      const bool spans_list = index != loops_.back();
      if (hardware_suffices && !spans_list) continue;
      if (access->op == Op::Write && nest > 0 && !spans_list) {
        // The lines of a larger tile would be evicted again before they are written.
        Node* offset = mul(access->offset(), cast(fits(nests[nest - 1]), DType::Int64));
        fetches_.push_back({nests[nest - 1], access->memory(), offset});
        continue;
      }
      Substitution next;
      next.bind(tile_extent(index), tile_extent(index));  // a Size needs the index itself
      next.bind(index, add(index, select(fits(busiest), index->step(), graph.integer(0))));
      const Fetch fetch = {busiest, next(access->memory()), next(access->offset())};
      spans_list ? add_list_fetch(fetch, offset_in_first_member(access))
                 : fetches_.push_back(fetch);
    }
  }

  /// Of several loops over the same rows of a list, the one that computes most fetches the next.
  void add_list_fetch(const Fetch& fetch, Node* place) {
    Node* member = fetch.memory->member();
    Node* first = member->op == Op::Index ? member->start() : member;
    const auto [entry, is_new] =
        list_fetches_.try_emplace({fetch.memory->parameter(), first, place}, fetches_.size());
    if (is_new) return fetches_.push_back(fetch);
    Fetch& chosen = fetches_[entry->second];
    if (cost_per_point(fetch.nest) > cost_per_point(chosen.nest)) chosen = fetch;
  }

  Nodes loops_;  ///< The indices of the open loops, outermost first.
  std::vector<Fetch> fetches_;
  std::map<std::tuple<int64_t, Node*, Node*>, size_t> list_fetches_;  ///< Places in fetches_.
};

/// The hardware does not follow a nest from a part of one row to the same part of the next.
void prefetch_rows(Node* nest, std::vector<Fetch>& fetches) {
  constexpr int64_t kElementsAhead = 1024;
  if (nest->op != Op::Nest || nest->rank() < 2 || nest->shape.back()->op != Op::Size) return;
  Graph& graph = *nest->graph;
  Node* row = nest_axis(graph, nest->rank() - 2);
  Substitution ahead;
  ahead.bind(row, add(row, ceildiv(graph.integer(kElementsAhead), nest->shape.back())));
  // Of reads that differ only in where they start, as a stencil's do, the last one serves all.
  std::map<std::pair<int, int>, const Node*> streams;
  for (const Node* sink : nest->blocks[0].nodes) {
    for (Node* operand : sink->args) {
      walk_uses(operand, Op::Read, [&](Node* read) {
        const Node* stride = is_stream(read, nest) ? slope(read->offset(), row) : nullptr;
        if (!stride || is_constant(stride, 0)) return;
        const Node*& last = streams[{read->memory()->id, stride->id}];
        if (!last || last->id < read->id) last = read;
      });
    }
  }
  for (const auto& [key, read] : streams)
    fetches.push_back({nest, read->memory(), ahead(read->offset())});
}

}  // namespace

void prefetch_tiles(Graph& graph) {
  std::vector<Fetch> fetches = Prefetcher(graph.body).fetches();
  walk(graph.body, [&](Node* node) { prefetch_rows(node, fetches); });
  for (const Fetch& fetch : fetches) {
    graph.append(fetch.nest->blocks[0],
                 {.op = Op::Prefetch, .args = {fetch.memory, graph.boolean(true), fetch.offset}});
  }
}

}  // namespace tilewright::passes
