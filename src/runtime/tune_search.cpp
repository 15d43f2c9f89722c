#include "runtime/tune_search.h"

#include <algorithm>

namespace tilewright::runtime {
namespace {

constexpr double kClearGain = 0.97;  // A smaller gain is noise, so the earlier setting stays.
constexpr double kShareForChoices = 0.7;
constexpr int kFurthestScale = 6;
constexpr int kPatience = 2;  // steps without a gain, since neighbouring sizes often tie

}  // namespace

std::optional<BestSetting> search(const SearchSpace& space) {
  std::optional<BestSetting> best;
  const auto wins = [&](const Setting& setting, double done) {
    const std::optional<double> time = space.measure(setting);
    space.progress(std::min(std::max(done, space.spent()), 1.0));
    if (!time || (best && *time >= best->seconds * kClearGain)) return false;
    best = {setting, *time, best ? best->untuned_seconds : *time};
    return true;
  };

  for (size_t choice = 0; choice < space.choices; ++choice) {
    if (best && space.spent() >= (space.open_sizes(best->setting.choice) ? kShareForChoices : 1))
      break;
    wins({choice, {}},
         kShareForChoices * static_cast<double>(choice + 1) / static_cast<double>(space.choices));
  }
  if (!best) return best;

  const int sizes = space.open_sizes(best->setting.choice);
  for (int size = 0; size < sizes; ++size) {
    const double done = kShareForChoices + (1 - kShareForChoices) * size / sizes;
    Setting trial = best->setting;
    trial.scales.resize(sizes);
    int& scale = trial.scales[size];
    for (const int step : {1, -1}) {
      scale = step;
      for (int misses = 0;
           misses < kPatience && std::abs(scale) <= kFurthestScale && space.spent() < 1;
           scale += step)
        misses = wins(trial, done) ? 0 : misses + 1;
    }
  }
  return best;
}

}  // namespace tilewright::runtime
