// The engine under the worst timing: a store that is as slow as can be, and many threads at once.

#include <atomic>
#include <mutex>
#include <thread>

#include "offload_support.h"
#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

/// A store with a simulated clock, which also counts all the memory that is alive. By default a
/// transfer happens only when it is waited for.
class FakeStore : public Store {
 public:
  std::unique_ptr<StoredCopy> write(std::span<const std::byte> bytes, Stream) override {
    return std::make_unique<LazyCopy>(*this, bytes);
  }
  Timestamp now(Stream) override { return at(clock_ += 1); }
  void clear() override { EXPECT_EQ(copies, 0); }

  Block allocate(size_t size, unsigned seed) {
    const Block block = noisy_block(size, seed);
    alive += size;
    return {{block.memory.get(), [this, block](std::byte*) { alive -= block.size; }}, size};
  }

  int64_t alive = 0, copies = 0;
  bool is_instant = false;  ///< Whether a transfer claims to be done as soon as it is polled.
  int fail_every = 0;       ///< Of the writes.

 private:
  static Timestamp at(double seconds) {
    return [seconds] { return seconds; };
  }

  class LazyCopy : public StoredCopy {
   public:
    LazyCopy(FakeStore& store, std::span<const std::byte> bytes) : store_(store) {
      ++store.copies;
      pending_ = [this, bytes] {
        if (store_.fail_every && ++store_.writes_ % store_.fail_every == 0) throw Error("no room");
        contents_.assign(bytes.begin(), bytes.end());
      };
    }
    ~LazyCopy() override { --store_.copies; }

    bool done() override { return store_.is_instant || !pending_; }

    TimeInterval finish(Stream) override {
      if (pending_) std::exchange(pending_, {})();
      return {at(store_.clock_), at(store_.clock_ += 0.5)};
    }

    std::shared_ptr<Storage> read(Stream) override {
      EXPECT_TRUE(done());
      const Block block = store_.allocate(contents_.size(), ~1U);
      pending_ = [this, target = block.memory.get()] { std::ranges::copy(contents_, target); };
      return storage_of(block);
    }

   private:
    FakeStore& store_;
    std::vector<std::byte> contents_;
    std::function<void()> pending_;
  };

  double clock_ = 0;
  int writes_ = 0;
};

struct SavedNoise {
  size_t size;
  unsigned seed;
  std::unique_ptr<Engine::SaveHandle> saved;

  bool returns_intact() const { return holds_noise(block_of(saved->load()), size, seed); }
};

SavedNoise save_noise(Engine& engine, const Block& block, unsigned seed) {
  return {block.size, seed,
          std::make_unique<Engine::SaveHandle>(engine.save(storage_of(block), ""))};
}

/// A step of random sizes, with storages saved twice, dead branches and loads out of order. Steps
/// with the same `shape` differ only in their data. After each save or load, `observe` gets the
/// bytes that the step itself refers to.
template <class Allocate, class Observe>
void random_step(Engine& engine, unsigned shape, unsigned seed, Allocate allocate,
                 Observe observe) {
  std::minstd_rand random(shape + 1);
  std::vector<SavedNoise> graph;
  engine.begin_forward();
  for (int layer = 0; layer < 24; ++layer, ++seed) {
    const Block block = allocate(100 * (1 + random() % 9), seed);
    do {
      graph.push_back(save_noise(engine, block, seed));
      observe(block.size, HookKind::kSave);
    } while (random() % 4 == 0);
  }
  engine.end_forward();
  observe(0, HookKind::kSave);
  for (; !graph.empty(); graph.pop_back()) {
    if (random() % 8 == 0) continue;
    const SavedNoise& noise = random() % 8 ? graph.back() : graph[random() % graph.size()];
    EXPECT_TRUE(noise.returns_intact());
    observe(noise.size, HookKind::kLoad);
  }
}

TEST(OffloadEngine, TheFakeStoreGivesRightDataWithinTheBudget) {
  for (const int64_t budget : {0, 500, 1500, 4000, 30000}) {
    auto owned = std::make_unique<FakeStore>();
    FakeStore& store = *owned;
    const auto engine = Engine::create(budget, std::move(owned));
    for (unsigned step = 0; step < 60; ++step) {
      SCOPED_TRACE(testing::Message() << "budget " << budget << ", step " << step);
      random_step(
          *engine, step / 3, 100 * step,
          [&](size_t size, unsigned seed) { return store.allocate(size, seed); },
          [&](int64_t in_use, HookKind kind) {
            // A block in use that is larger than the whole budget is exempt from it.
            const int64_t uncounted = kind == HookKind::kSave && in_use > budget ? in_use : 0;
            EXPECT_LE(store.alive, std::max(budget + uncounted, in_use));
          });
      EXPECT_EQ(store.alive + store.copies, 0);
      const Report report = engine->report();
      EXPECT_EQ(report.bytes_written > 0, report.bytes_saved > budget);
    }
  }
}

TEST(OffloadEngine, WritesThatFailLateLoseNothing) {
  auto owned = std::make_unique<FakeStore>();
  FakeStore& store = *owned;
  store.fail_every = 3;
  const auto engine = Engine::create(1500, std::move(owned));
  for (unsigned step = 0; step < 30; ++step) {
    random_step(
        *engine, step / 3, 100 * step,
        [&](size_t size, unsigned seed) { return store.allocate(size, seed); },
        [](int64_t, HookKind) {});
    EXPECT_EQ(store.alive + store.copies, 0);
    EXPECT_EQ(engine->take_warning(), step == 0 ? "no room" : "");
  }
}

TEST(OffloadEngine, ADeadBranchDoesNotBlockPrefetch) {
  constexpr unsigned kLayers = 12, kSize = 100;
  for (const bool is_instant : {true, false}) {
    auto store = std::make_unique<FakeStore>();
    store->is_instant = is_instant;
    const auto engine = Engine::create(int64_t{4} * kSize, std::move(store));
    for (const bool is_planned : {false, true}) {
      std::vector<SavedNoise> live, dead;
      engine->begin_forward();
      for (unsigned seed = 0; seed < 2 * kLayers; ++seed) {
        auto& branch = seed < kLayers ? live : dead;
        branch.push_back(save_noise(*engine, noisy_block(kSize, seed), seed));
      }
      engine->end_forward();
      for (; !live.empty(); live.pop_back()) EXPECT_TRUE(live.back().returns_intact());
      // Without a plan, a prefetch does not wait for the writes that would make room for it.
      if (!is_planned && !is_instant) continue;
      EXPECT_LE(engine->report().misses, is_planned ? 0 : 2);
      EXPECT_GT(engine->report().prefetched, 0);
    }
  }
}

/// For ThreadSanitizer: trainers share an engine, and a collector drops their abandoned graphs.
TEST(OffloadEngine, ThreadsShareOneEngine) {
  for (const Io io : {Io::kNative, Io::kPortable}) {
    const auto engine = Engine::create(3000, disk_store({default_folder(), true, io}));
    std::mutex mutex;
    std::vector<SavedNoise> garbage;
    std::atomic<int> training = 3;
    std::atomic<int64_t> most_read = 0;

    const auto train = [&](unsigned seed) {
      const auto allocate = [](size_t size, unsigned each) {
        return noisy_block(size, each, each * 997 % kBlock);
      };
      for (unsigned step = 0; step < 4; ++step, seed += 100) {
        random_step(*engine, step / 2, seed, allocate, [](int64_t, HookKind) {});
        most_read = std::max(most_read.load(), engine->report().bytes_read);
        for (int layer = 0; layer < 6; ++layer) {
          SavedNoise noise = save_noise(*engine, allocate(900, seed), seed);
          const std::lock_guard lock(mutex);
          garbage.push_back(std::move(noise));
        }
        engine->abandon_forward();
      }
      --training;
    };
    std::thread trainers[] = {std::thread(train, 1000), std::thread(train, 2000),
                              std::thread(train, 3000)};
    while (training > 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      const std::lock_guard lock(mutex);
      if (!garbage.empty()) garbage.pop_back();
    }
    for (std::thread& trainer : trainers) trainer.join();
    EXPECT_GT(most_read, 0);
    EXPECT_EQ(engine->take_warning(), "");
  }
}

}  // namespace
}  // namespace tilewright::offload
