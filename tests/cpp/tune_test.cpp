#include <gtest/gtest.h>

#include <cmath>

#include "runtime/tune_search.h"
#include "tilewright/tilewright.h"

namespace tilewright {
namespace {

using runtime::Setting;

/// Choice 0 cannot run, choice 2 is best, and its two sizes are best at 8 times and a quarter.
struct Bowl {
  double share_per_trial = 0;
  int trials = 0;
  std::vector<double> shown = {};

  std::optional<runtime::BestSetting> search() {
    return runtime::search({.choices = 4,
                            .open_sizes = [](size_t) { return 2; },
                            .measure = [&](Setting setting) -> std::optional<double> {
                              ++trials;
                              if (setting.choice == 0) return {};
                              setting.scales.resize(2);
                              return 1 + std::abs(static_cast<int>(setting.choice) - 2) +
                                     std::abs(setting.scales[0] - 3) +
                                     std::abs(setting.scales[1] + 2);
                            },
                            .spent = [&] { return trials * share_per_trial; },
                            .progress = [&](double done) { shown.push_back(done); }});
  }
};

TEST(Tune, FindsTheBottomOfABowl) {
  Bowl bowl;
  const runtime::BestSetting best = bowl.search().value();
  EXPECT_EQ(best.setting.choice, 2);
  EXPECT_EQ(best.setting.scales, (std::vector{3, -2}));
  EXPECT_EQ(best.seconds, 1);
  EXPECT_EQ(best.untuned_seconds, 7);
  EXPECT_TRUE(std::is_sorted(bowl.shown.begin(), bowl.shown.end()));
}

TEST(Tune, StopsWhenItsTimeHasGoneButNotBeforeOneChoiceRuns) {
  Bowl hurried = {.share_per_trial = 5};
  EXPECT_EQ(hurried.search().value().setting.choice, 1);
  EXPECT_EQ(hurried.trials, 2);

  Bowl short_of_time = {.share_per_trial = 0.25};
  EXPECT_EQ(short_of_time.search().value().setting.scales, (std::vector{1, 0}));
  EXPECT_EQ(short_of_time.trials, 4);
}

TEST(Tune, LeavesOutputsAloneAndSkipsCallsThatAreRefused) {
  const Kernel add("add", {"x", "n"}, [](Tensor x, int n) {
    require(x.shape(0) >= n, {"too short"});
    tiles(x.shape(0), x.shape(1), [&](Span i, Span j) { x(i, j) += n; });
  });
  std::vector<float> data(12, 1);
  const TensorView x = TensorView::dense(data.data(), DType::Float32, {3, 4});
  const Tuning best =
      add.tune({{x, int64_t{9}}, {x, int64_t{2}}}, {.seconds = 1e-9, .again = true});
  EXPECT_EQ(best.choice, 1);
  EXPECT_EQ(best.tile_sizes.size(), 2);
  EXPECT_EQ(data, std::vector<float>(12, 1));
  add(x, 2);
  EXPECT_EQ(data, std::vector<float>(12, 3));
  EXPECT_THROW(add.tune({{x, int64_t{9}}}), ArgumentError);
}

}  // namespace
}  // namespace tilewright
