#include "autodiff/replay.h"

#include <algorithm>
#include <numeric>

#include "ir/builder/flow.h"
#include "ir/builder/typing.h"
#include "ir/printer.h"

namespace tilewright::autodiff {

using namespace ir;

namespace {

/// A launch value that `size` never exceeds, or null if only the limits of the language bound it.
Node* useful_bound(Node* size) {
  constexpr int64_t kLoose = 1 << 24;
  Node* bound = passes::upper_bound(size);
  if (!bound || size->uniform) return bound;
  bool is_loose = false;
  walk_uses(bound, Op::Const, [&](const Node* number) {
    is_loose |= number->range.high > kLoose || number->range.low < -kLoose;
  });
  return is_loose ? nullptr : bound;
}

/// Whether a load takes each element at most once, since its own block stores to the same ones.
bool is_update_in_place(const passes::Sites& sites, Node* load) {
  const passes::Site& own = sites.at(load);
  const auto stores_there = [&](const passes::Site& other) {
    const Node* store = other.access;
    return store->op == Op::Store && store->update() == Update::Assign && other.path == own.path &&
           is_constant(store->mask(), true) && other.coordinates == own.coordinates;
  };
  return load->memory()->args.empty() && !may_follow(own, own) &&
         std::ranges::any_of(sites.of(load->memory(), own.statement()), stores_there);
}

}  // namespace

void build_loop(Op op, const std::vector<Node>& indices,
                const std::function<void(const Nodes&)>& body) {
  Builder& in = builder();
  const Nodes estimates(op == Op::Parallel ? 2 : 0, in.graph.integer(0));
  compound({.op = op, .args = estimates, .blocks = {{}}}, [&](Node* loop) {
    in.inside(loop, loop->blocks[0], [&] {
      Nodes bound;
      for (Node index : indices) {
        index.where = in.where;
        bound.push_back(loop->args.emplace_back(in.graph.add(index, in.block().scope)));
      }
      body(bound);
    });
  });
}

Node index_over(Node* start, Node* stop, Node* step) {
  return {.op = Op::Index, .dtype = DType::Int64, .args = {start, stop, step}};
}

Node* new_tensor(const std::string& name, DType dtype, const Nodes& shape, bool zeroed) {
  Graph& graph = builder().graph;
  const Parameter parameter = {name, Parameter::Kind::Tensor, dtype,
                               static_cast<int>(shape.size())};
  return graph.parameter(Op::Tensor, graph.add_output(parameter, {shape, -1, zeroed}));
}

Node* new_buffer(DType dtype, const Nodes& shape) {
  return builder().pin({.op = Op::Buffer, .dtype = dtype, .shape = shape});
}

Node* load_whole(Node* memory) {
  if (!memory->is_memory()) return memory;
  return builder().pin(whole_access(Op::Load, memory, extents(memory), {}));
}

void store_whole(Node* buffer, Node* value) {
  Node store = whole_access(Op::Store, buffer, buffer->shape, {});
  store.args.push_back(value);
  builder().pin(std::move(store));
}

Nodes in_order(Node* root, const std::function<bool(Node*)>& wanted) {
  Nodes found;
  walk_while(root, [&](Node* node) {
    const bool takes = wanted(node);
    if (takes) found.push_back(node);
    return takes;
  });
  std::ranges::sort(found, {}, &Node::id);  // a floating node is made after its operands
  return found;
}

Node slot_of(Op op, Node* tape, Node* row, const Nodes& shape) {
  Graph& graph = *tape->graph;
  const auto rank = static_cast<int>(shape.size());
  Node access = {
      .op = op, .dtype = tape->dtype, .args = {tape, graph.boolean(true), row}, .shape = shape};
  for (int axis = 0; axis < rank; ++axis)
    access.args.push_back(ramp(graph.integer(0), shape[axis], 1, axis, rank));
  std::vector<int> axes(rank + 1);
  std::iota(axes.begin(), axes.end(), 0);
  access.attributes = attr::MemoryAccess{axes};
  return access;
}

bool is_whole(const Node* access) {
  const Node* memory = access->memory();
  if (memory->op == Op::Tensor || access->rank() != memory->rank() ||
      !is_constant(access->mask(), true))
    return false;
  const std::vector<int>& unchecked = access->get<attr::MemoryAccess>().whole_axes;
  for (int axis = 0; axis < memory->rank(); ++axis) {
    const Node* at = access->coordinates()[axis];
    if (!passes::is_unit_ramp(at) || at->get<attr::Ramp>().axis != axis ||
        !is_constant(at->start(), 0) || std::ranges::count(unchecked, axis) == 0)
      return false;
  }
  return true;
}

Node* Replay::find(const Node* node) const {
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (const auto known = scope->values.find(node); known != scope->values.end())
      return known->second;
  }
  return nullptr;
}

Node* Replay::operator()(Node* node) {
  if (Node* known = find(node)) return known;
  for (Node* each : in_order(node, [&](Node* operand) { return !find(operand); }))
    bind(each, translate(each));
  return find(node);
}

Nodes Replay::operator()(NodeSpan nodes) {
  Nodes values;
  for (Node* node : nodes) values.push_back((*this)(node));
  return values;
}

/// For a node that is in no block.
Node* Replay::translate(Node* node) {
  Graph& graph = builder().graph;
  const Graph& source = forward_.graph();
  if (!node->floats && node->op != Op::TileSize)
    throw InternalError(cat("the backward uses a '", name_of(node->op), "' that is not in scope"));
  switch (node->op) {
    case Op::TileSize: return min(max((*this)(node->input()), 1), kMaxChosenTileSize);
    case Op::Size: return tile_extent((*this)(node->index()));
    case Op::Tensor:
      return tensor_at(
          source.output_at(node->parameter()) ? output_for(node->parameter()) : node->parameter(),
          node);
    case Op::Count: {
      const Output* output = source.output_at(node->parameter());
      return graph.parameter(Op::Count, output ? output->like : node->parameter());
    }
    default: return copy(node);
  }
}

Node* Replay::copy(const Node* node) {
  Nodes args = (*this)(node->args);
  if (node->floats && is_elementwise(node->op)) {
    // The function of a scan is applied to whole tiles when it is reversed.
    const Nodes shape = broadcast_together(args);
    if (!shape.empty()) {
      return builder().pin({.op = node->op,
                            .dtype = node->dtype,
                            .args = args,
                            .shape = shape,
                            .attributes = node->attributes});
    }
    Node* scalar = compute_like(node, args);
    if (is_elementwise(scalar->op) && scalar->where.file.empty()) scalar->where = node->where;
    return scalar;
  }
  Node same = {.op = node->op,
               .dtype = node->dtype,
               .args = std::move(args),
               .shape = (*this)(node->shape),
               .attributes = node->attributes};
  return node->floats ? builder().graph.intern(std::move(same)) : builder().pin(std::move(same));
}

int Replay::output_for(int position) {
  if (!outputs_.contains(position)) {
    Output output = *forward_.graph().output_at(position);
    output.shape = (*this)(output.shape);
    outputs_[position] = builder().graph.add_output(forward_.graph().parameters[position], output);
  }
  return outputs_[position];
}

Node* Replay::tensor_at(int position, const Node* tensor) {
  return builder().graph.parameter(Op::Tensor, position,
                                   tensor->args.empty() ? nullptr : (*this)(tensor->member()));
}

Node Replay::access_like(const Node* access, Op op, Node* memory) {
  Nodes args = (*this)(access->coordinates());
  args.insert(args.begin(), {memory, (*this)(access->mask())});
  return {.op = op,
          .dtype = memory->dtype,
          .args = args,
          .shape = (*this)(access->shape),
          .attributes = attr::MemoryAccess{access->get<attr::MemoryAccess>().whole_axes}};
}

Node Replay::index_like(const Node* index) {
  Node same = index_over((*this)(index->start()), (*this)(index->stop()), (*this)(index->step()));
  same.attributes = index->attributes;
  return same;
}

void Replay::scoped(const std::function<void()>& body) {
  scopes_.emplace_back();
  body();
  scopes_.pop_back();
}

void Replay::freeze(const Node* buffer, Node* contents) {
  bind(buffer, contents);
  scopes_.back().frozen[buffer] = true;
}

void Replay::fork(Node* buffer, Node* contents) {
  Node* own = new_buffer(buffer->dtype, (*this)(buffer->shape));
  store_whole(own, contents);
  bind(buffer, own);
  scopes_.back().frozen[buffer] = false;
  scopes_.back().stored[own] = contents;
}

bool Replay::is_frozen(const Node* buffer) const {
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (const auto known = scope->frozen.find(buffer); known != scope->frozen.end())
      return known->second;
  }
  return false;
}

Node* Replay::contents(Node* buffer) {
  Node* own = (*this)(buffer);
  const auto known = scopes_.back().stored.find(own);
  return known != scopes_.back().stored.end() ? known->second : load_whole(own);
}

void Replay::run_first_time() {
  is_first_run_ = true;
  run_block(forward_.graph().body);
  is_first_run_ = false;
}

void Replay::run_block(const Block& block) {
  scoped([&] {
    for (Node* statement : block.nodes) run(statement);
  });
}

void Replay::run_loop(const Node* loop, const std::optional<Node>& index,
                      const std::function<void(Node*)>& begin) {
  builder().where = loop->where;
  ++loops_being_run_;
  build_loop(index ? Op::For : Op::Loop, index ? std::vector{*index} : std::vector<Node>{},
             [&](const Nodes& bound) {
               scoped([&] {
                 if (loop->op == Op::For) bind(loop->index(), bound[0]);
                 if (begin) begin(index ? bound[0] : nullptr);
                 run_block(loop->blocks[0]);
               });
             });
  --loops_being_run_;
  forget_stores(loop);
}

void Replay::forget_stores(const Node* statement) {
  for (Node* memory : forward_.outer_memory(statement)) {
    if (memory->op == Op::Buffer && !is_frozen(memory) && forward_.stores_to(memory, statement))
      scopes_.back().stored.erase((*this)(memory));
  }
}

void Replay::run(Node* statement) {
  builder().where = statement->where;
  switch (statement->op) {
    case Op::Print:
    case Op::Continue: return;
    case Op::Break:
      // A reversed loop runs only the iterations that the forward did.
      if (loops_being_run_ > 0) copy(statement);
      return;
    case Op::Check:
      // The forward has checked the data. Sizes are checked again, since accesses rely on them.
      if (statement->rank() == 0 && !is_constant((*this)(statement->condition()), true))
        copy(statement);
      return;
    case Op::Load: return bind(statement, load(statement));
    case Op::Store: return store(statement);
    case Op::For: return run_loop(statement, index_like(statement->index()));
    case Op::Loop: return run_loop(statement, std::nullopt);
    case Op::If:
      branch(
          strong((*this)(statement->condition())), [&] { run_block(statement->blocks[0]); },
          [&] { run_block(statement->blocks[1]); });
      return forget_stores(statement);
    case Op::Parallel: return run_parallel_loop(statement);
    case Op::Scan: {
      Node* scan = nullptr;
      scoped([&] { scan = copy(statement); });  // so that its Elements can be bound later
      return bind(statement, scan);
    }
    default: return bind(statement, copy(statement));
  }
}

void Replay::run_parallel_loop(const Node* loop) {
  if (!is_first_run_) return;  // it stores only to tensors
  std::vector<Node> indices;
  for (const Node* index : loop->indices()) indices.push_back(index_like(index));
  build_loop(Op::Parallel, indices, [&](const Nodes& bound) {
    scoped([&] {
      for (size_t i = 0; i < bound.size(); ++i) bind(loop->indices()[i], bound[i]);
      run_block(loop->blocks[0]);
    });
  });
}

Node* Replay::load(Node* node) {
  Node* memory = node->memory();
  if (memory->op == Op::Buffer && is_whole(node)) return contents(memory);
  if (memory->op != Op::Tensor || !forward_.stores_to(memory, nullptr)) return copy(node);
  if (forward_.graph().output_at(memory->parameter()))
    return forward_.sites().is_overwritten(node) ? load_overwritten(node) : copy(node);
  Node* value = copy(node);
  lost[value] = cat("its backward needs these elements of ", describe(memory),
                    ", which the kernel also writes; write to a tw.output instead");
  return value;
}

Node* Replay::load_overwritten(Node* node) {
  std::optional<Node> place = place_on_tape(node);
  if (place && !is_first_run_) return builder().pin(std::move(*place));
  Node* value = copy(node);
  if (place) {
    place->op = Op::Store;
    place->args.push_back(value);
    builder().pin(std::move(*place));
  } else if (!is_first_run_) {
    lost[value] =
        cat("its backward needs these elements of ", describe(node->memory()),
            ", which are overwritten later, in a loop whose length the launch cannot tell; keep "
            "the value in a tile, or store the new one to another tw.output");
  }
  return value;
}

/// A Load of what the first run records of `load`. An update in place is recorded in a tensor like
/// its own, and any other in one that has a row for each iteration.
std::optional<Node> Replay::place_on_tape(Node* load) {
  const auto tape = [&](const Nodes& shape) {
    if (is_first_run_) tapes_[load] = new_tensor("tape", load->dtype, (*this)(shape), false);
    return tapes_.at(load);
  };
  if (is_update_in_place(forward_.sites(), load))
    return access_like(load, Op::Load, tape(extents(load->memory())));
  Node* row = forward_.graph().integer(0);
  Nodes shape = {forward_.graph().integer(1)};
  for (const passes::Enclosure& around : forward_.sites().at(load).path) {
    if (around.owner->op == Op::Loop) return std::nullopt;
    for (Node* index : around.owner->indices()) {
      Node* most = useful_bound(trip_count(index));
      if (!most) return std::nullopt;
      shape[0] = mul(shape[0], max(most, int64_t{0}));
      row = add(mul(row, most), floordiv(sub(index, index->start()), index->step()));
    }
  }
  for (Node* extent : load->shape) {
    Node* most = useful_bound(extent);
    if (!most || shape.size() == kMaxRank) return std::nullopt;
    shape.push_back(max(most, int64_t{0}));
  }
  return slot_of(Op::Load, tape(shape), (*this)(row), (*this)(load->shape));
}

void Replay::store(const Node* node) {
  Node* memory = node->memory();
  if (memory->op == Op::Tensor) {
    if (is_first_run_ && forward_.graph().output_at(memory->parameter())) copy(node);
    return;
  }
  if (is_frozen(memory)) return;
  const Node* own = copy(node);
  scopes_.back().stored.erase(own->memory());
  if (is_whole(node) && node->update() == Update::Assign && own->stored()->shape == own->shape)
    scopes_.back().stored[own->memory()] = own->stored();
}

}  // namespace tilewright::autodiff
