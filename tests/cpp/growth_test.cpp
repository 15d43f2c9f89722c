// Large kernels and long lists: limits, small stacks, and the work that they take.

#include <pthread.h>

#include <random>
#include <set>

#include "ir/limits.h"
#include "runtime/overlap.h"
#include "support.h"

namespace tilewright {
namespace {

void on_small_stack(std::function<void()> work) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 256 << 10);
  const auto run = [](void* given) -> void* {
    (*static_cast<std::function<void()>*>(given))();
    return nullptr;
  };
  pthread_t thread;
  ASSERT_EQ(pthread_create(&thread, &attributes, run, &work), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

void nest_branches(const Tensor& y, int64_t levels) {
  if (levels == 0) return store(y, {0}, 7);
  when(y(1) < levels, [&] { nest_branches(y, levels - 1); });
}

const Kernel& nested_branches() {
  static const Kernel kernel("nested", {"y", "levels"},
                             [](Tensor y, int64_t levels) { nest_branches(y, levels); });
  return kernel;
}

TEST(Growth, NestingHasALimit) {
  std::vector<int64_t> y(2);
  EXPECT_CONTAINS(message_of<KernelError>([&] {
                    nested_branches().source({view_of(y), int64_t{ir::kMostNesting + 1}}, "ir");
                  }),
                  "nested past the limit of 1000 levels");
}

TEST(Growth, DeepNestingIsGeneratedOrRefusedOnASmallStack) {
  std::vector<int64_t> y(2);
  const std::vector<Argument> deepest = {view_of(y), int64_t{ir::kMostNesting}};
  on_small_stack([&] {
    EXPECT_CONTAINS(message_of<KernelError>([&] { nested_branches().source(deepest, "ir"); }),
                    "too much for this thread's stack");
  });
  nested_branches().check(deepest);
  EXPECT_EQ(y[0], 7);
  const std::string source = nested_branches().source(deepest, "cpu");
  on_small_stack([&] { EXPECT_EQ(nested_branches().source(deepest, "cpu"), source); });
}

TEST(Growth, NestedLoopsTakeNoExponentialTimeToGetTheirBarriers) {
  const std::function<void(Tensor, int)> nest = [&](const Tensor& y, int levels) {
    if (levels == 0) return;
    range(y.shape(0), [&](const Tile& i) {
      y(i, all) = y(0, all) + 1;
      nest(y, levels - 1);
      y(0, all) = y(i, all) * 2;
    });
  };
  const Kernel kernel("nested", {"y"}, [&](Tensor y) { nest(y, 50); });
  std::vector<float> y(4);
  EXPECT_CONTAINS(kernel.source({view_of(y, {2, 2})}, "cuda"), "  device::barrier();\n    ");
}

/// A view of float32 that counts how often its axes are looked at.
struct CountedView {
  struct Rank {
    static inline int64_t uses = 0;
    operator int() const { return ++uses, 2; }
  };
  void* data;
  int64_t shape[2];
  int64_t strides[2];
  bool written = true;
  DType dtype = DType::Float32;
  Rank rank = {};
};
using CountedViews = std::vector<CountedView>;

/// No test reads these elements, so they need only addresses.
void* element_at(int64_t offset) { return reinterpret_cast<void*>(0x7000'0014 + 4 * offset); }

std::set<std::pair<int, int>> overlapping_pairs(const CountedViews& views) {
  std::vector<runtime::LocatedView<CountedView>> placed;
  for (const CountedView& view : views)
    placed.push_back(
        {runtime::ByteRange(view), &view, view.written, static_cast<int>(placed.size()), 0});
  std::set<std::pair<int, int>> pairs;
  runtime::find_overlaps(placed.data(), placed.data() + placed.size(),
                         [&](const auto& output, const auto& other) {
                           EXPECT_TRUE(output.written);
                           pairs.insert(std::minmax(output.parameter, other.parameter));
                           return false;
                         });
  return pairs;
}

TEST(Growth, TheOverlapSearchFindsWhatComparingAllPairsDoes) {
  std::mt19937 random(2);
  const auto below = [&](int limit) { return static_cast<int64_t>(random() % limit); };
  size_t found = 0;
  for (int trial = 0; trial < 200; ++trial) {
    const int64_t pitch = 20 + below(60);
    const int64_t strides[] = {pitch, pitch, -pitch, 2 * pitch, pitch + 1, 1, 1, -1, 2, 0};
    CountedViews views;
    for (int i = 0; i < 60; ++i) {
      views.push_back({element_at(below(1500)),
                       {below(12), 1 + below(3)},
                       {strides[below(trial % 2 ? 5 : 4)], strides[5 + below(5)]},
                       below(3) > 0,
                       below(8) ? DType::Float32 : DType::Float16});
    }
    std::set<std::pair<int, int>> expected;
    for (int i = 0; i < std::ssize(views); ++i) {
      for (int j = 0; j < i; ++j) {
        if ((views[i].written || views[j].written) && runtime::overlap(views[i], views[j]))
          expected.emplace(j, i);
      }
    }
    ASSERT_EQ(overlapping_pairs(views), expected) << trial;
    found += expected.size();
  }
  EXPECT_GT(found, 2000);
}

TEST(Growth, TheOverlapSearchIsFarFromQuadratic) {
  using Layout = std::function<CountedView(int64_t i, int64_t n)>;
  const std::pair<const char*, Layout> layouts[] = {
      {"columns",
       [](auto i, auto n) {
         return CountedView{element_at(i), {50, 1}, {n, 1}};
       }},
      {"reversed",
       [](auto i, auto n) {
         return CountedView{element_at(i), {50, 1}, {-n, 1}};
       }},
      {"interleaved rows",
       [](auto i, auto n) {
         return CountedView{element_at(7 * i), {9, 7}, {7 * n, 1}};
       }},
      {"blocks",
       [](auto i, auto n) {
         return CountedView{element_at(i % 4 * 5 * n + i / 4 * 4), {5, 4}, {n, 1}};
       }},
      {"columns with steps of their own",
       [](auto i, auto n) {
         return CountedView{element_at(i), {3, 1}, {(n + i) * n, 1}};
       }},
      {"outputs in even columns, inputs along the odd ones",
       [](auto i, auto n) {
         return i % 2 ? CountedView{element_at(i * n + 1), {1, n / 2}, {n, 2}, false}
                      : CountedView{element_at(i), {n, 1}, {n, 1}};
       }},
      {"outputs beside sliding windows",
       [](auto i, auto n) {
         return i < n / 2 ? CountedView{element_at(i), {50, n / 2}, {2 * n, 1}, false}
                          : CountedView{element_at(n + i), {50, 1}, {2 * n, 1}};
       }},
  };
  for (const auto& [name, layout] : layouts) {
    std::vector<int64_t> work;
    for (const int64_t n : {200, 2000}) {
      CountedViews views;
      for (int64_t i = 0; i < n; ++i) views.push_back(layout(i, n));
      CountedView::Rank::uses = 0;
      EXPECT_TRUE(overlapping_pairs(views).empty()) << name;
      work.push_back(CountedView::Rank::uses);
    }
    EXPECT_LT(work[1], 20 * work[0]) << name;
  }
}

}  // namespace
}  // namespace tilewright
