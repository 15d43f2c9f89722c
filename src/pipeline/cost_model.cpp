#include "pipeline/cost_model.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "support/text.h"

namespace tilewright::pipeline {
namespace {

// Sums and products of such costs cannot overflow, even in the largest schedule.
constexpr double kLargest = 1e100;

}  // namespace

void require_quantities(std::string_view name, const Figure& figure) {
  const std::span<const double> values = numbers(figure);
  if (values.empty()) throw ScheduleError(cat(name, " is empty; give a number, or one a rank"));
  for (size_t at = 0; at < values.size(); ++at) {
    if (values[at] >= 0 && values[at] <= kLargest) continue;
    throw ScheduleError(cat(name, figure.index() == 0 ? "" : cat("[", at, "]"), " is ", values[at],
                            "; it must be a finite number, not negative and at most ", kLargest));
  }
}

std::span<const double> numbers(const Figure& figure) {
  if (const double* one = std::get_if<double>(&figure)) return {one, 1};
  return std::get<std::vector<double>>(figure);
}

std::vector<double> expand(std::string_view name, const Figure& figure, int count,
                           std::string_view noun) {
  if (const double* one = std::get_if<double>(&figure)) return std::vector<double>(count, *one);
  const auto& list = std::get<std::vector<double>>(figure);
  if (std::ssize(list) != count) {
    throw ScheduleError(cat(name, " is a list of ", list.size(), "; give one number, or ", count,
                            ": one for each ", noun));
  }
  return list;
}

std::vector<double> caps(const std::optional<Figure>& memory, int ranks) {
  std::vector<double> cap = expand("memory", memory.value_or(INFINITY), ranks, "rank");
  if (std::ranges::any_of(cap, [](double value) { return std::isnan(value); })) {
    throw ScheduleError("memory is nan; it must be a number, or left out for no cap");
  }
  return cap;
}

std::string exact_text(const Figure& figure) {
  const auto shortest = [](double value) {
    std::string text(32, '\0');
    text.resize(std::to_chars(text.data(), text.data() + text.size(), value).ptr - text.data());
    return text;
  };
  return figure.index() == 0 ? shortest(numbers(figure)[0]) : tuple_text(numbers(figure), shortest);
}

double without_rounding_error(double value) {
  const double rounded = std::round(value * 1e6) / 1e6;
  return std::abs(rounded - value) <= 1e-12 * std::abs(value) ? rounded : value;
}

void Costs::validate() const {
  require_quantities("forward", forward);
  require_quantities("backward_input", backward_input);
  require_quantities("backward_weight", backward_weight);
  require_quantities("transfer", transfer);
  require_quantities("held", held);
  if (backward) require_quantities("backward", *backward);
  require_quantities("activations", activations);
  require_quantities("resident", resident);
  require_quantities("buffers", buffers);
  if (!offload_bandwidth) return;
  require_quantities("offload_bandwidth", *offload_bandwidth);
  const double least = std::ranges::min(numbers(*offload_bandwidth));
  if (least < 1 / kLargest) {
    throw ScheduleError(cat("offload_bandwidth is ", least, "; it must be above 0, or left out"));
  }
}

CostModel::CostModel(Shape shape_of_plan, const Costs& costs)
    : shape(std::move(shape_of_plan)), fixed_memory(shape.ranks) {
  costs.validate();
  const std::vector<std::vector<int>> chunks = shape.stages_by_rank();
  // An amount is shared among a rank's stages. A rate or a ratio is the same for each.
  enum Nature { kAmount, kRate };
  const auto by_stage = [&](std::string_view name, const Figure& figure, Nature nature) {
    if (costs.per_stage && figure.index() == 1)
      return expand(name, figure, shape.stages(), "stage");
    const std::vector<double> by_rank = expand(name, figure, shape.ranks, "rank");
    std::vector<double> values;
    for (const int rank : shape.placement) {
      values.push_back(by_rank[rank] / (nature == kAmount ? chunks[rank].size() : 1));
    }
    return values;
  };
  const auto forward = by_stage("forward", costs.forward, kAmount);
  const auto input = by_stage("backward_input", costs.backward_input, kAmount);
  const auto weight = by_stage("backward_weight", costs.backward_weight, kAmount);
  const auto backward = by_stage("backward", costs.backward.value_or(0.0), kAmount);
  const auto transfer = by_stage("transfer", costs.transfer, kRate);
  const auto held = by_stage("held", costs.held, kRate);
  const auto activations = by_stage("activations", costs.activations, kAmount);
  const auto resident = by_stage("resident", costs.resident, kAmount);
  const auto buffers = by_stage("buffers", costs.buffers, kAmount);
  const auto bandwidth =
      by_stage("offload_bandwidth", costs.offload_bandwidth.value_or(1.0), kRate);

  for (int s = 0; s < shape.stages(); ++s) {
    const double saved = activations[s];
    const double kept = held[s] * saved;
    const double send_forward = shape.crosses(s) ? transfer[s] : 0;
    const double send_back = shape.crosses(s - 1) ? transfer[s] : 0;
    const double copy = costs.offload_bandwidth ? saved / bandwidth[s] : INFINITY;
    StageCosts& stage = stages.emplace_back();
    stage[Kind::Forward] = {.duration = forward[s], .delay = send_forward, .taken = saved};
    stage[Kind::Input] = {.duration = input[s],
                          .delay = send_back,
                          .taken = std::max(kept - saved, 0.0),
                          .freed = std::max(saved - kept, 0.0)};
    stage[Kind::Weight] = {.duration = weight[s], .freed = kept};
    stage[Kind::Backward] = {.duration = costs.backward ? backward[s] : input[s] + weight[s],
                             .delay = send_back,
                             .freed = saved};
    stage[Kind::Offload] = {.copy = copy};
    stage[Kind::WaitOffload] = {.freed = saved};
    stage[Kind::Reload] = {.taken = saved, .copy = copy};
    fixed_memory[shape.placement[s]] += resident[s] + buffers[s] * shape.microbatches;
  }
}

double CostModel::peak(int rank, const Row& row) const {
  long double level = 0;
  long double highest = 0;
  for (const Action action : row) {
    level += cost(action).taken;
    highest = std::max(highest, level);
    level -= cost(action).freed;
  }
  return without_rounding_error(static_cast<double>(fixed_memory[rank] + highest));
}

}  // namespace tilewright::pipeline
