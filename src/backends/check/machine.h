#pragma once

#include <deque>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "backends/check/copies.h"
#include "backends/check/golden.h"
#include "backends/check/races.h"
#include "backends/check/ring.h"

namespace tilewright::check {

/// The modelled device while a kernel runs: its memory, and the checks on each access.
class Machine {
 public:
  /// One side of a load, a store or a copy. `inputs` are the mask and the coordinates.
  struct Access {
    const ir::Node* site;
    Extents shape;
    std::vector<const Value*> inputs;
    Region& region;
  };

  Machine(const Job& job, const Progress& progress);

  Region& tensor(int64_t parameter, int64_t member) { return tensors_[parameter][member]; }

  /// The memory of a Buffer, a Scratch, an Acquire or a Pop. Fails if `site` may not use it.
  Region& local(const ir::Node* memory, const ir::Node* site);

  /// Runs a Buffer, a Scratch or a Queue.
  void allocate(const ir::Node* node, const Extents& shape);

  /// Frees the staged memory that was allocated since `allocations()` gave `mark`.
  void free_since(size_t mark);
  size_t allocations() const { return staged_.size(); }

  /// Runs an Acquire, a Pop, a Push or a Release.
  void use_queue(const ir::Node* node);

  void load(const Access& access, Value& result);
  void store(const Access& access, const Value& value);
  void copy(const Access& source, const Access& target);
  void compute(int64_t operations);
  void barrier();

  /// Between these two, `stores` add to private sums, which reach their tensors with one rounding.
  void begin_sums(const ir::Nodes& stores) { private_stores_ = {stores.begin(), stores.end()}; }
  void end_sums();

  void begin_parallel_loop(Races::Iterations iterations);
  void begin_iteration(int64_t number);
  void end_parallel_loop() { begin_parallel_loop({}); }

  CheckReport finish(Golden& golden);

 private:
  struct Allocation {
    const ir::Node* node;
    int64_t bytes;
  };
  /// What accumulate has added to one element, and the last line that did.
  struct Sum {
    Scalar total;
    const ir::Node* site = nullptr;
  };

  void locate(const Access& access, Lanes& lanes);
  void read(const Access& access, const Lanes& lanes, Value& result);
  void write(const Access& access, const Lanes& lanes, const Value& value);
  /// Adds in `arithmetic`, and rounds to the type of the memory.
  void add_at(const ir::Node* site, Region& region, int64_t element, int64_t offset, Scalar term,
              DType arithmetic) const;

  const Job& job_;
  const Progress& progress_;
  DeviceModel model_;
  Races races_;
  PendingCopies copies_;
  CheckCounts report_;

  std::vector<std::deque<Region>> tensors_;
  std::unordered_map<const ir::Node*, Region> locals_;
  std::unordered_map<const ir::Node*, Ring> rings_;
  std::unordered_map<const ir::Node*, Ring::Lease> leases_;
  std::vector<Allocation> staged_;
  std::unordered_set<const ir::Node*> private_stores_;
  std::map<Region*, std::vector<Sum>> sums_;
  Lanes lanes_[2];  ///< Kept between accesses, as is `in_transit_`, to save allocations.
  Value in_transit_;
};

}  // namespace tilewright::check
