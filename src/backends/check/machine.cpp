#include "backends/check/machine.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "ir/launch_values.h"
#include "ir/printer.h"

namespace tilewright::check {
namespace {

using ir::Node;
using ir::Op;
using ir::Update;

Scalar plus(Scalar a, Scalar b, DType dtype) {
  const Operand operands[] = {{&a}, {&b}};
  Scalar sum;
  ir::evaluate(Op::Add, dtype, dtype, operands, 1, &sum);
  return sum;
}

DType widest(DType dtype) { return is_float(dtype) ? DType::Float64 : DType::Int64; }

}  // namespace

Machine::Machine(const Job& job, const Progress& progress)
    : job_(job),
      progress_(progress),
      model_(job.options.device),
      races_(progress),
      copies_(job.options.device, progress),
      tensors_(job.arguments.size()) {
  // Whatever overlaps an output is the same view, so its first address identifies it.
  std::map<const char*, std::shared_ptr<History>> histories;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    for (const TensorView& view : ir::tensors_of(job.arguments[i])) {
      const Region& tensor =
          tensors_[i].emplace_back(job.graph.parameters[i].name_of(tensors_[i].size()), view);
      if (!job.written[i] || view.size() == 0 || histories.contains(tensor.data)) continue;
      histories[tensor.data] =
          std::make_shared<History>(History{std::vector<uint32_t>(view.size())});
    }
  }
  for (std::deque<Region>& list : tensors_) {
    for (Region& tensor : list) {
      const bool is_empty = std::ranges::count(tensor.shape, 0) > 0;
      if (!is_empty && histories.contains(tensor.data)) tensor.history = histories[tensor.data];
    }
  }
}

Region& Machine::local(const Node* memory, const Node* site) {
  if (memory->op == Op::Buffer || memory->op == Op::Scratch) return locals_.at(memory);
  const Ring::Lease& lease = leases_.at(memory);
  return lease.ring->use(site, lease);
}

void Machine::allocate(const Node* node, const Extents& shape) {
  if (node->op != Op::Buffer) {
    const int64_t buffers = node->op == Op::Queue ? node->get<ir::attr::Queue>().depth : 1;
    staged_.push_back({node, volume(shape) * size_of(node->dtype) * buffers});
    int64_t bytes = 0;
    for (const Allocation& allocation : staged_) bytes += allocation.bytes;
    if (bytes > job_.options.device.local_bytes) {
      const auto item = [](const Allocation& each) {
        return cat(each.bytes, " for ", ir::describe(each.node));
      };
      progress_.fail(node, "local memory is over capacity: a core has ",
                     job_.options.device.local_bytes, " bytes, but needs ", bytes, " (",
                     join(staged_, ", ", item), ")");
    }
    report_.scratch_bytes = std::max(report_.scratch_bytes, bytes);
  }
  if (node->op == Op::Queue) {
    rings_.try_emplace(node, node, shape, progress_);
  } else {
    locals_.erase(node);
    locals_.try_emplace(node, ir::describe(node), node->dtype, shape, node->op == Op::Scratch);
  }
}

void Machine::free_since(size_t mark) {
  if (staged_.size() == mark) return;
  for (const Allocation& allocation : std::span(staged_).subspan(mark)) {
    const Node* node = allocation.node;
    if (node->op == Op::Scratch) copies_.wait_for(locals_.at(node));
    if (node->op != Op::Queue) continue;
    rings_.at(node).check_all_released();
    for (const Region& buffer : rings_.at(node).buffers) copies_.wait_for(buffer);
    rings_.erase(node);
  }
  staged_.resize(mark);
  model_.barrier();  // the next allocation must not reuse this memory sooner
}

void Machine::use_queue(const Node* node) {
  if (node->op == Op::Acquire || node->op == Op::Pop) {
    Ring& ring = rings_.at(node->queue());
    leases_[node] = node->op == Op::Acquire ? ring.acquire(node) : ring.pop(node);
    return copies_.wait_for(ring.buffers[leases_[node].position]);
  }
  Ring::Lease& lease = leases_.at(node->memory());
  node->op == Op::Push ? lease.ring->push(node, lease) : lease.ring->release(node, lease);
}

void Machine::locate(const Access& access, Lanes& lanes) {
  const Region& region = access.region;
  lanes.locate(access.site, access.shape, access.inputs, region.name, region.shape, region.strides,
               progress_);
  copies_.check_access(access.site, region, lanes);
}

void Machine::read(const Access& access, const Lanes& lanes, Value& result) {
  const Region& region = access.region;
  const int64_t size = size_of(region.dtype);
  if (region.is_tensor) report_.bytes_read += lanes.active * size;
  races_.read(access.site, region, lanes);
  if (region.staged) {
    lanes.each([&](size_t, int64_t element) {
      if (!region.defined[element])
        progress_.fail(access.site, region.element_text(element), " is read before it is written");
    });
  }
  result.resize(access.shape);
  if (lanes.active < std::ssize(result.data)) std::ranges::fill(result.data, Scalar{});
  lanes.each([&](size_t lane, int64_t) {
    result.data[lane] = ir::read_element(region.data + lanes.offsets[lane] * size, region.dtype);
  });
  if (job_.options.finite && region.is_tensor && is_float(region.dtype)) {
    lanes.each([&](size_t lane, int64_t element) {
      if (std::isnan(result.data[lane].real()))
        progress_.fail(access.site, region.element_text(element), " is already nan");
    });
  }
}

void Machine::add_at(const Node* site, Region& region, int64_t element, int64_t offset, Scalar term,
                     DType arithmetic) const {
  char* address = region.data + offset * size_of(region.dtype);
  const Scalar old = ir::read_element(address, region.dtype);
  const Scalar sum = ir::convert(plus(old, term, arithmetic), arithmetic, region.dtype);
  ir::write_element(address, region.dtype, sum);
  if (job_.options.finite && is_float(region.dtype) && !std::isfinite(sum.real()) &&
      std::isfinite(old.real()) && std::isfinite(term.real())) {
    progress_.fail(site, "the sum in ", region.element_text(element), " is ",
                   ir::to_text(sum, region.dtype));
  }
}

void Machine::write(const Access& access, const Lanes& lanes, const Value& value) {
  if (lanes.active == 0) return;
  Region& region = access.region;
  const Update update =
      private_stores_.contains(access.site) ? Update::Accumulate : access.site->update();
  const DType dtype = region.dtype;
  const int64_t size = size_of(dtype);
  if (region.is_tensor) report_.bytes_written += lanes.active * size;
  if (region.is_tensor && update != Update::Accumulate) races_.write(access.site, region, lanes);
  Sum* sums = nullptr;
  if (update == Update::Accumulate)
    sums = sums_.try_emplace(&region, volume(region.shape)).first->second.data();

  for (Rows row(access.shape); row; ++row) {
    const Operand values = row.of(value);
    for (int64_t i = 0; i < row.length; ++i) {
      const int64_t element = lanes.elements[row.first + i];
      if (element == Lanes::kMasked) continue;
      const int64_t offset = lanes.offsets[row.first + i];
      if (update == Update::Assign) {
        ir::write_element(region.data + offset * size, dtype, values[i]);
        if (region.staged) region.defined[element] = 1;
      } else if (sums) {
        sums[element] = {plus(sums[element].total, values[i], widest(dtype)), access.site};
      } else {
        if (region.staged && !region.defined[element])
          progress_.fail(access.site, region.element_text(element),
                         " is added to before it is written");
        add_at(access.site, region, element, offset, values[i], arithmetic_type(dtype));
      }
    }
  }
  if (update != Update::Assign) compute(lanes.active);
}

void Machine::load(const Access& access, Value& result) {
  locate(access, lanes_[0]);
  if (access.region.is_tensor) model_.access(lanes_[0].active * size_of(access.region.dtype));
  if (access.region.staged) model_.touch(access.region.usage, false);
  read(access, lanes_[0], result);
}

void Machine::store(const Access& access, const Value& value) {
  locate(access, lanes_[0]);
  if (access.region.is_tensor) model_.access(lanes_[0].active * size_of(access.region.dtype));
  if (access.region.staged) model_.touch(access.region.usage, true);
  write(access, lanes_[0], value);
}

void Machine::copy(const Access& source, const Access& target) {
  locate(source, lanes_[0]);
  locate(target, lanes_[1]);
  copies_.start(target.site, source.region, lanes_[0], target.region, lanes_[1]);
  read(source, lanes_[0], in_transit_);
  write(target, lanes_[1], in_transit_);
  const bool inbound = source.region.is_tensor;
  if (const int64_t bytes = lanes_[0].active * size_of(source.region.dtype))
    model_.copy((inbound ? target : source).region.usage, inbound ? kCopyIn : kCopyOut, bytes);
}

void Machine::compute(int64_t operations) {
  report_.operations += operations;
  model_.compute(operations);
}

void Machine::barrier() {
  copies_.wait_for_all();
  model_.barrier();
}

void Machine::begin_parallel_loop(Races::Iterations iterations) {
  barrier();
  model_.join_cores();
  races_.begin_loop(std::move(iterations));
}

void Machine::begin_iteration(int64_t number) {
  barrier();
  model_.move_to(number);
  races_.begin_iteration(number);
}

void Machine::end_sums() {
  for (const auto& [tensor, sums] : std::exchange(sums_, {})) {
    for (Rows row(tensor->shape); row; ++row) {
      const int64_t first =
          std::inner_product(row.at.begin(), row.at.end(), tensor->strides.begin(), int64_t{0});
      for (int64_t i = 0; i < row.length; ++i) {
        const Sum& sum = sums[row.first + i];
        if (!sum.site) continue;
        const int64_t offset = first + (i == 0 ? 0 : i * tensor->strides.back());
        add_at(sum.site, *tensor, row.first + i, offset, sum.total, widest(tensor->dtype));
        races_.write_after_loop(sum.site, *tensor, row.first + i);
      }
    }
  }
}

CheckReport Machine::finish(Golden& golden) {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    for (size_t member = 0; member < tensors_[i].size() && job_.written[i]; ++member) {
      const Region& output = tensors_[i][member];
      if (!output.history) continue;
      golden.compare_output(job_.graph.parameters[i].name, member, output,
                            [&](int64_t element) { return races_.writer_of(output, element); });
      const std::vector<uint32_t>& writes = output.history->writes;
      if (const int64_t count = std::ranges::count(writes, 0)) {
        const int64_t first = std::ranges::find(writes, 0) - writes.begin();
        report_.unwritten.push_back({output.name, count, unflatten(first, output.shape)});
      }
    }
  }
  golden.finish();
  return {report_, std::make_shared<timeline::Schedule>(model_.finish())};
}

}  // namespace tilewright::check
