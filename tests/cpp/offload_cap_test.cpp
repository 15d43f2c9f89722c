// Recomputation and the cap on all memory, against a model of a training step.

#include <unistd.h>

#include <fstream>

#include "offload/state_store.h"
#include "offload_support.h"
#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

/// A block holds noise, and the one operation makes the noise of the next seed.
class NextSeed : public Replayer {
 public:
  static constexpr size_t kSize = 500;

  explicit NextSeed(int& replays) : replays_(replays) {}

  void fingerprint(ValueId value, const Storage& storage) override {
    EXPECT_TRUE(holds_noise(static_cast<const BlockStorage&>(storage).block, kSize, value));
  }

  Storages replay(const Program& program, const Inputs& sources) override {
    replays_ += static_cast<int>(program.operations.size());
    EXPECT_EQ(sources.size(), 1U);
    const auto& [first, source] = sources.front();
    EXPECT_TRUE(holds_noise(block_of(source), kSize, first));
    return {storage_of(noisy_block(kSize, first + program.operations.size()))};
  }

 private:
  int& replays_;
};

/// A disk whose transfers each claim to have taken a second.
class SlowStore : public Store {
 public:
  std::unique_ptr<StoredCopy> write(std::span<const std::byte> bytes, Stream) override {
    return std::make_unique<SlowCopy>(disk_->write(bytes, 0));
  }
  Timestamp now(Stream) override { return disk_->now(0); }
  void clear() override { disk_->clear(); }

 private:
  struct SlowCopy : StoredCopy {
    explicit SlowCopy(std::unique_ptr<StoredCopy> copy) : copy(std::move(copy)) {}
    bool done() override { return copy->done(); }
    std::shared_ptr<Storage> read(Stream) override { return copy->read(0); }
    TimeInterval finish(Stream) override {
      const Timestamp start = copy->finish(0).start;
      return {start, [start] { return start() + 1; }};
    }

    std::unique_ptr<StoredCopy> copy;
  };

  const std::unique_ptr<Store> disk_ = disk_store({default_folder()});
};

TEST(OffloadRecompute, ChainsReturnIntactFromSourcesThatMoveOrAreFreedEarly) {
  for (const int64_t units : {0, 3, 7, 60}) {
    const auto engine = Engine::create(units * NextSeed::kSize, std::make_unique<SlowStore>());
    int replays = 0;
    for (unsigned step = 0; step < 6; ++step) {
      std::minstd_rand random(step / 3 + 1);
      std::vector<std::pair<ValueId, Engine::SaveHandle>> graph;
      auto tape = std::make_shared<Tape>(std::make_unique<NextSeed>(replays));
      const int64_t bytes[] = {NextSeed::kSize};
      const Timestamp never_slow = [] { return 0.0; };
      engine->begin_forward();
      for (ValueId value = tape->add_value(bytes[0]); value < 60;) {
        if (value == 0 || random() % 3) {
          const auto storage = storage_of(noisy_block(NextSeed::kSize, value));
          graph.emplace_back(value, engine->save(storage, "", 0, {tape, value}));
        }
        value = tape->add_operation({value}, bytes, {never_slow, never_slow}, false);
      }
      engine->end_forward();
      tape->close();
      tape.reset();
      std::vector<std::optional<Engine::SaveHandle>> handles;
      for (auto& [value, handle] : graph) {
        handles.emplace_back(std::move(handle));
        if (random() % 5 == 0) handles.back().reset();
      }
      for (; !handles.empty(); handles.pop_back()) {
        const auto& handle = handles.back();
        const ValueId value = graph[handles.size() - 1].first;
        if (!handle) continue;
        EXPECT_TRUE(holds_noise(block_of(handle->load()), NextSeed::kSize, value));
      }
      EXPECT_LE(engine->report().peak_resident, std::max<int64_t>(units, 1) * bytes[0]);
    }
    EXPECT_EQ(replays > 0, units == 3 || units == 7) << units;
  }
}

TEST(OffloadRecompute, ARecipeStopsAtWhatIsSavedOrHeldAndNeedsAllItsInputs) {
  int replays = 0;
  Tape tape(std::make_unique<NextSeed>(replays));
  const auto run = [&](std::vector<ValueId> inputs, int64_t bytes) {
    return tape.add_operation(std::move(inputs), {&bytes, 1}, {}, false);
  };
  const ValueId input = tape.add_value(1), weight = tape.add_value(1);
  const ValueId saved = run({input}, 10), large = run({saved, weight}, 100);
  const ValueId result = run({run({large}, 30), saved}, 5);
  tape.set_storage(saved, 7);
  tape.set_storage(result, 8);
  EXPECT_FALSE(tape.recipe_for(saved));
  EXPECT_FALSE(tape.recipe_for(result));
  tape.hold(weight);
  const Recipe recipe = tape.recipe_for(result).value_or(Recipe{});
  EXPECT_EQ(recipe.program.operations, (std::set{1, 2, 3}));
  EXPECT_EQ(recipe.cost.sources, std::vector<StorageId>{7});
  EXPECT_EQ(recipe.cost.workspace, 100 + 30 - 5);
  tape.close();
  EXPECT_FALSE(tape.recipe_for(result));
}

TEST(OffloadGauge, AnAllocatorsPeakIsExactWhenItIsNewAndOtherwiseABound) {
  AllocatorGauge::Counters counters{10, 50, 100};
  AllocatorGauge gauge([&] { return counters; });
  counters = {20, 80, 300};
  EXPECT_EQ(gauge.take_peak(), 80);
  counters = {5, 80, 330};
  EXPECT_EQ(gauge.take_peak(), 50);
  counters = {5, 80, 900};
  EXPECT_EQ(gauge.take_peak(), 80);
  counters = {5, 6, 940};  // the program has reset the peak
  EXPECT_EQ(gauge.take_peak(), 45);
}

TEST(OffloadGauge, AvailableMemoryRespectsEveryControlGroupAbove) {
  const fs::path root = fs::path(testing::TempDir()) / ("groups" + std::to_string(getpid()));
  const auto write = [&](const fs::path& name, const char* text) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  EXPECT_THROW(available_memory(root), Error);
  write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   8 kB\n");
  EXPECT_EQ(available_memory(root), 8192);

  write("proc/self/cgroup", "3:cpu:/x\n0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  EXPECT_EQ(available_memory(root), 8192);
  write("sys/fs/cgroup/pod/memory.max", "5000\n");
  write("sys/fs/cgroup/pod/memory.current", "3000\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 2000\nactive_file 300\ninactive_file 700\n");
  EXPECT_EQ(available_memory(root), 2700);

  write("proc/self/cgroup", "4:memory:/docker/unmounted\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "400\n");
  EXPECT_EQ(available_memory(root), 600);
  fs::remove_all(root);
}

TEST(OffloadState, TheLargestStateStaysFirstAndLeavesRoomForTheRest) {
  constexpr int64_t kMebibyte = 1 << 20;
  const std::vector<ParameterCost> costs = {
      {kMebibyte, 0}, {200 * kMebibyte, 0}, {20 * kMebibyte, 0}, {20 * kMebibyte, 0}};
  const auto stays = [&](int64_t room, int64_t allowance) {
    return divide_step(costs, room * kMebibyte, allowance * kMebibyte).stays;
  };
  EXPECT_EQ(stays(1000, 1000), (std::vector{true, true, true, true}));
  EXPECT_EQ(stays(1000, 205), (std::vector{true, true, false, false}));
  EXPECT_EQ(stays(1000, 50), (std::vector{true, false, true, true}));
  EXPECT_EQ(stays(230, 50), (std::vector{false, false, false, false}));
  EXPECT_EQ(divide_step(costs, 1000 * kMebibyte, 0).ends, (std::vector<size_t>{1, 2, 3, 4}));
}

#ifdef __linux__
/// Also for ThreadSanitizer, since the gauge samples on a thread of its own.
TEST(OffloadGauge, TheProcessGaugeSeesAPeakBelowTheHighWaterMark) {
  constexpr int64_t kSize = 32 << 20;
  const std::shared_ptr<MemoryGauge> gauge = ProcessGauge::create();
  for (const int64_t size : {2 * kSize, kSize}) {
    gauge->take_peak();
    const int64_t before = gauge->usage();
    {
      const std::shared_ptr<std::byte> pages = map_pages(size);
      UntouchedPages fresh({pages.get(), static_cast<size_t>(size)});
      EXPECT_GT(gauge->usage() - before, size * 3 / 4);
      fresh.touch();
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    }
    EXPECT_GT(gauge->take_peak() - gauge->usage(), size * 3 / 4);
  }
}
#endif

}  // namespace
}  // namespace tilewright::offload
