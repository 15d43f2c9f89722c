// Overlap against brute force, the cache, scratch memory and threads.

#include <atomic>
#include <fstream>
#include <random>
#include <set>
#include <thread>

#include "runtime/cache.h"
#include "runtime/overlap.h"
#include "runtime/scratch.h"
#include "runtime/specialisation_cache.h"
#include "runtime/threads.h"
#include "support.h"

namespace tilewright::runtime {
namespace {

TensorView random_view(std::mt19937& random) {
  alignas(8) static char memory[4096];
  constexpr DType kTypes[] = {DType::Int8, DType::Float16, DType::Float32, DType::Float64};
  const auto between = [&](int low, int high) { return low + int(random() % (high - low + 1)); };
  TensorView view = {.rank = between(0, 3), .dtype = kTypes[between(0, 3)]};
  view.data = memory + 2048 + between(-6, 6) * ptrdiff_t{size_of(view.dtype)};
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = between(0, 19) == 0 ? 0 : between(1, 4);
    view.strides[axis] = between(-12, 12);
  }
  return view;
}

/// The address of each byte of each element, in order.
std::vector<intptr_t> bytes_of(const TensorView& view) {
  std::vector<intptr_t> bytes;
  for (int64_t element = 0; element < view.size(); ++element) {
    auto address = reinterpret_cast<intptr_t>(view.data);
    for (int64_t axis = 0, rest = element; axis < view.rank; rest /= view.shape[axis++])
      address += rest % view.shape[axis] * view.strides[axis] * size_of(view.dtype);
    for (int i = 0; i < size_of(view.dtype); ++i) bytes.push_back(address + i);
  }
  return bytes;
}

TEST(Overlap, AgreesWithBruteForce) {
  std::mt19937 random(1);
  int overlapping = 0, interleaved = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    const TensorView a = random_view(random), b = random_view(random);
    const std::vector<intptr_t> first = bytes_of(a), second = bytes_of(b);
    const std::set<intptr_t> distinct(first.begin(), first.end());
    const bool meet = std::any_of(second.begin(), second.end(),
                                  [&](intptr_t byte) { return distinct.contains(byte); });
    ASSERT_EQ(overlap(a, b), meet) << trial;
    ASSERT_EQ(overlaps_itself(a), distinct.size() < first.size()) << trial;
    ASSERT_EQ(ByteRange(a).size(), first.empty() ? 0 : *distinct.rbegin() + 1 - *distinct.begin());
    ASSERT_TRUE(!same_elements(a, b) || first == second) << trial;
    overlapping += meet;
    interleaved +=
        !meet && ByteRange(a).begin < ByteRange(b).end && ByteRange(b).begin < ByteRange(a).end;
  }
  EXPECT_GT(overlapping, 2000);
  EXPECT_GT(interleaved, 2000);
}

TEST(Overlap, SeparatesTheViewsOfAHugeFusedProjection) {
  static float start[8192];
  TensorView q = TensorView::dense(start, DType::Float32, {64, 1 << 20, 32, 128});
  q.strides[0] *= 3;
  q.strides[1] *= 3;
  TensorView k = q;
  k.data = start + 4096;
  EXPECT_FALSE(overlaps_itself(q));
  EXPECT_FALSE(overlap(q, k));
  k.data = start + 4095;
  EXPECT_TRUE(overlap(q, k));
}

class CacheTest : public ::testing::Test {
 protected:
  std::vector<fs::path> files() const { return {fs::directory_iterator(folder.path()), {}}; }

  const TemporaryFolder folder{::testing::TempDir()};
  const Cache cache{folder.path(), 3500};
};

TEST_F(CacheTest, GivesBackAnyBytesUnderTheirOwnKeyOnly) {
  const std::string value("a\0\n\xff", 4);
  cache.insert("key", "replaced");
  cache.insert("key", value);
  EXPECT_EQ(Cache(folder.path()).find("key"), value);
  EXPECT_EQ(cache.find("ke"), std::nullopt);

  // As if two keys had one digest.
  const fs::path first = files().at(0);
  cache.insert("kez", "another");
  for (const fs::path& path : files()) fs::rename(path, first);
  EXPECT_EQ(cache.find("key"), std::nullopt);
}

TEST_F(CacheTest, EveryTruncationAndEveryChangedByteIsAMiss) {
  cache.insert("key", "some compiled code");
  const fs::path path = files().at(0);
  const std::string whole = read_private_file(path).value();
  const auto found_in = [&](const std::string& contents) {
    std::ofstream(path, std::ios::binary) << contents;
    return cache.find("key").has_value();
  };
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string changed = whole;
    changed[i] ^= 1;
    EXPECT_FALSE(found_in(changed)) << i;
    EXPECT_FALSE(found_in(whole.substr(0, i))) << i;
  }
  EXPECT_TRUE(found_in(whole));
}

TEST_F(CacheTest, EvictsWhatWasUsedLongestAgo) {
  const std::string value(1000, 'v');
  for (const char* key : {"a", "b", "c"}) {
    cache.insert(key, value);
    for (const fs::path& path : files())
      fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(1));
  }
  ASSERT_TRUE(cache.find("a"));
  cache.insert("d", value);
  EXPECT_FALSE(cache.find("b"));
  EXPECT_TRUE(cache.find("a") && cache.find("c") && cache.find("d"));
}

TEST_F(CacheTest, AReaderNeverSeesHalfAnEntry) {
  const Cache roomy(folder.path());
  const std::string value(50'000, 'v');
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (int round = 0; round < 30; ++round) {
        roomy.insert("key", value);
        ASSERT_TRUE(roomy.find("key") == value);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(files().size(), 1U);
}

TEST(ScratchMemory, IsAlignedKeptBetweenLaunchesAndNotSharedWithANestedOne) {
  void* kept = nullptr;
  {
    ScratchMemory outer(2);
    ASSERT_TRUE(outer.grow(1, 5000));
    kept = outer.slots()[1].data;
    EXPECT_EQ(reinterpret_cast<uintptr_t>(kept) % 64, 0U);
    EXPECT_GT(outer.slots()[1].bytes, 5000);
    std::fill_n(static_cast<char*>(kept), outer.slots()[1].bytes, 0);
    EXPECT_NE(ScratchMemory(2).slots()[1].data, kept);
    EXPECT_FALSE(outer.grow(0, INT64_MAX));
  }
  EXPECT_EQ(ScratchMemory(2).slots()[1].data, kept);
}

TEST(Threads, EachRunsOnceTheCallerFirstAndNoneNests) {
  const std::thread::id caller = std::this_thread::get_id();
  std::vector<int> calls(thread_count());
  on_each_thread([&](int thread) {
    ++calls.at(thread);
    EXPECT_EQ(thread == 0, std::this_thread::get_id() == caller);
    EXPECT_EQ(thread_count(), 1);
  });
  EXPECT_EQ(calls, std::vector<int>(calls.size(), 1));
}

TEST(Threads, ManyCallersShareOneKernelAndEachIterationRunsOnce) {
  const Kernel increment("increment", {"x", "y"}, [](Tensor x, Tensor y) {
    tiles({x.shape(0), 100}, [&](Span i) { y(i) = x(i) + 1; });
  });
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([&] {
      for (const int count : {0, 1, 201, 1'000'003}) {
        std::vector<int32_t> x(count, 41);
        increment(view_of(x), view_of(x));
        EXPECT_EQ(std::count(x.begin(), x.end(), 42), count);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(Threads, TheHostGetsPrintsAndStopsALaunchFromTheCallingThread) {
  struct StopsAfterPrint : Host {
    bool interrupted() noexcept override {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      return !printed.empty();
    }
    void print(const std::string& text) noexcept override {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      printed += text;
    }
    std::thread::id caller = std::this_thread::get_id();
    std::string printed;
  } host;
  const Kernel endless("endless", {"y"}, [](Tensor y) {
    grid(y.shape(0), [&](Tile i) {
      when(i == 999, [&] {
        print({"stuck at ", i});
        repeat_while([] { return true; }, [&] { y(i) = 1; });
      });
    });
  });
  std::vector<float> y(1000);
  const Argument arguments[] = {view_of(y)};
  SpecialisationCache::of(endless)
      ->specialise(arguments, SpecialisationCache::definition_of(endless))
      .launch(arguments, host);
  EXPECT_EQ(host.printed, "stuck at 999\n");
}

}  // namespace
}  // namespace tilewright::runtime
