#include "offload/tape.h"

#include <algorithm>

namespace tilewright::offload {
namespace {

/// The most operations in a recipe. It keeps the cost of finding all recipes linear.
constexpr size_t kLongestRecipe = 64;

}  // namespace

void Program::merge(const Program& other) {
  operations.insert(other.operations.begin(), other.operations.end());
  results.insert(results.end(), other.results.begin(), other.results.end());
  for (const auto& [value, use] : other.last_uses)
    last_uses[value] = std::max(last_uses[value], use);
  for (const ValueId result : results) last_uses.erase(result);
}

ValueId Tape::add_value(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  values_.push_back({bytes});
  return static_cast<ValueId>(values_.size()) - 1;
}

ValueId Tape::add_operation(std::vector<ValueId> inputs, std::span<const int64_t> output_bytes,
                            TimeInterval time, bool costly) {
  const std::lock_guard lock(mutex_);
  const auto first = static_cast<ValueId>(values_.size());
  for (const int64_t bytes : output_bytes) values_.push_back({bytes, operations_.size()});
  operations_.push_back(
      {std::move(inputs), first, static_cast<ValueId>(values_.size()), std::move(time), costly});
  return first;
}

void Tape::hold(ValueId value) {
  const std::lock_guard lock(mutex_);
  values_.at(value).is_held = true;
}

void Tape::set_storage(ValueId value, std::optional<StorageId> storage) {
  const std::lock_guard lock(mutex_);
  values_.at(value).storage = storage;
}

void Tape::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
}

std::optional<Recipe> Tape::recipe_for(ValueId result) const {
  const std::lock_guard lock(mutex_);
  if (is_closed_ || !values_[result].storage) return std::nullopt;
  Recipe recipe;
  recipe.program.results = {result};
  std::set<OperationId>& operations = recipe.program.operations;
  std::set<ValueId> seen;
  for (std::vector<ValueId> pending = {result}; !pending.empty();) {
    const ValueId id = pending.back();
    pending.pop_back();
    const Value& value = values_[id];
    if (!seen.insert(id).second || value.is_held) continue;
    if (value.storage && id != result) {
      recipe.sources.push_back(id);
      recipe.cost.sources.push_back(*value.storage);
    } else if (!value.producer || operations.size() == kLongestRecipe) {
      return std::nullopt;
    } else if (operations.insert(*value.producer).second) {
      const std::vector<ValueId>& inputs = operations_[*value.producer].inputs;
      pending.insert(pending.end(), inputs.begin(), inputs.end());
    }
  }
  if (operations.empty()) return std::nullopt;
  measure(recipe);
  return recipe;
}

/// Finds when each intermediate value can be freed, and what the recipe costs.
void Tape::measure(Recipe& recipe) const {
  auto& [operations, last_uses, results] = recipe.program;
  std::map<OperationId, int64_t> made, freed;
  for (const OperationId id : operations) {
    const Operation& operation = operations_[id];
    for (const ValueId input : operation.inputs) {
      if (last_uses.contains(input)) last_uses[input] = id;
    }
    for (ValueId output = operation.first_output; output < operation.end_output; ++output) {
      if (output != results.front()) last_uses[output] = id;
      made[id] += values_[output].bytes;
    }
    recipe.cost.times.push_back(operation.time);
    if (operation.costly) recipe.cost.shared = {{this, id}, operation.time};
  }
  for (const auto& [value, id] : last_uses) freed[id] += values_[value].bytes;

  int64_t live = 0, peak = 0;
  for (const OperationId id : operations) {
    const int64_t scratch =
        operations_[id].costly ? made[id] : 0;  // such kernels repack their data
    peak = std::max(peak, live + made[id] + scratch);
    live += made[id] - freed[id];
  }
  recipe.cost.workspace = peak - values_[results.front()].bytes;
}

}  // namespace tilewright::offload
