#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "offload/record.h"

namespace tilewright::offload {

/// The contents of a storage between two writes. Values are numbered as they first appear.
using ValueId = int;

/// Numbers the operations of one forward pass, in the order in which they ran.
using OperationId = int;

/// Operations to run again, in their first order.
struct Program {
  /// Adds the work of another, so that what the two have in common runs once.
  void merge(const Program& other);

  std::set<OperationId> operations;
  std::map<ValueId, OperationId> last_uses;  ///< Of the intermediate values.
  std::vector<ValueId> results;
};

/// How to make a value again from values that are still to be had.
struct Recipe {
  Program program;
  std::vector<ValueId> sources;  ///< What each of `cost.sources` holds.
  RecipeCost cost;
};

/// The framework's side of a tape. It has the operations themselves, and the values that it holds.
class Replayer {
 public:
  using Storages = std::vector<std::shared_ptr<Storage>>;
  using Inputs = std::vector<std::pair<ValueId, std::shared_ptr<Storage>>>;

  virtual ~Replayer() = default;

  /// Called before `storage`, which holds `value`, is freed. `replay` checks its result against it.
  virtual void fingerprint(ValueId value, const Storage& storage) = 0;

  /// Returns the program's results. Throws if one is not what forward computed.
  virtual Storages replay(const Program& program, const Inputs& sources) = 0;
};

/// The data flow of one forward pass on one device, as far as its operations can be run again with
/// the same result. Any thread may call it.
class Tape : public std::enable_shared_from_this<Tape> {
 public:
  explicit Tape(std::unique_ptr<Replayer> replayer) : replayer_(std::move(replayer)) {}

  Replayer& replayer() const { return *replayer_; }

  /// A value that no recorded operation made.
  ValueId add_value(int64_t bytes);

  /// Returns the value of the first output. The others follow it. A `costly` operation is one that
  /// several results should share, and not each run for themselves.
  ValueId add_operation(std::vector<ValueId> inputs, std::span<const int64_t> output_bytes,
                        TimeInterval time, bool costly);

  /// From now on the replayer has the value itself.
  void hold(ValueId value);

  /// Says which saved storage has the value, or that none does any longer.
  void set_storage(ValueId value, std::optional<StorageId> storage);

  /// Ends the recording. Writes go unseen from now on, so no more recipes are given.
  void close();

  /// Works back from a saved value to held values and saved storages. There is no recipe if the way
  /// leads through an operation that was not recorded, or is too long.
  std::optional<Recipe> recipe_for(ValueId result) const;

 private:
  struct Value {
    int64_t bytes;
    std::optional<OperationId> producer = {};
    std::optional<StorageId> storage = {};
    bool is_held = false;
  };

  struct Operation {
    std::vector<ValueId> inputs;
    ValueId first_output, end_output;
    TimeInterval time;
    bool costly;
  };

  void measure(Recipe& recipe) const;

  const std::unique_ptr<Replayer> replayer_;
  mutable std::mutex mutex_;
  std::vector<Value> values_;
  std::vector<Operation> operations_;
  bool is_closed_ = false;
};

/// Where a saved storage's contents came from.
struct Origin {
  std::shared_ptr<Tape> tape;
  ValueId value = 0;
};

}  // namespace tilewright::offload
