// The engine under the worst timing: a store that is as slow as can be, and many threads at once.

#include <atomic>
#include <mutex>
#include <thread>

#include "offload_support.h"
#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

/// A transfer happens only when it is waited for. It also counts all the memory that is alive.
class SluggishStore : public Store {
 public:
  std::unique_ptr<Copy> write(std::span<const std::byte> bytes, Stream) override {
    return std::make_unique<Lazy>(*this, bytes);
  }
  Moment now(Stream) override { return at(clock_ += 1); }
  void clear() override { EXPECT_EQ(copies, 0); }

  Block allocate(size_t size, unsigned seed) {
    const Block block = noisy_block(size, seed);
    alive += size;
    return {{block.memory.get(), [this, block](std::byte*) { alive -= block.size; }}, size};
  }

  int64_t alive = 0, copies = 0;
  int fail_every = 0;  ///< Of the writes.

 private:
  static Moment at(double seconds) {
    return [seconds] { return seconds; };
  }

  class Lazy : public Copy {
   public:
    Lazy(SluggishStore& store, std::span<const std::byte> bytes) : store_(store) {
      ++store.copies;
      pending_ = [this, bytes] {
        if (store_.fail_every && ++store_.writes_ % store_.fail_every == 0) throw Error("no room");
        contents_.assign(bytes.begin(), bytes.end());
      };
    }
    ~Lazy() override { --store_.copies; }

    bool done() override { return !pending_; }

    Interval finish(Stream) override {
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
    SluggishStore& store_;
    std::vector<std::byte> contents_;
    std::function<void()> pending_;
  };

  double clock_ = 0;
  int writes_ = 0;
};

struct SavedNoise {
  size_t size;
  unsigned seed;
  std::unique_ptr<Engine::Saved> saved;

  bool returns_intact() const { return holds_noise(block_of(saved->load()), size, seed); }
};

SavedNoise save_noise(Engine& engine, const Block& block, unsigned seed) {
  return {block.size, seed, std::make_unique<Engine::Saved>(engine.save(storage_of(block), ""))};
}

/// A step of random sizes, with storages saved twice, dead branches and loads out of order. Steps
/// of one `shape` do the same, with other contents. It calls `observe` with the bytes that it
/// holds.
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
      observe(block.size, Act::kSave);
    } while (random() % 4 == 0);
  }
  engine.end_forward();
  observe(0, Act::kSave);
  for (; !graph.empty(); graph.pop_back()) {
    if (random() % 8 == 0) continue;
    const SavedNoise& noise = random() % 8 ? graph.back() : graph[random() % graph.size()];
    EXPECT_TRUE(noise.returns_intact());
    observe(noise.size, Act::kLoad);
  }
}

TEST(OffloadEngine, TheSlowestStoreGivesRightDataWithinTheBudget) {
  for (const int64_t budget : {0, 500, 1500, 4000, 30000}) {
    auto owned = std::make_unique<SluggishStore>();
    SluggishStore& store = *owned;
    const auto engine = Engine::create(budget, std::move(owned));
    for (unsigned step = 0; step < 60; ++step) {
      SCOPED_TRACE(testing::Message() << "budget " << budget << ", step " << step);
      random_step(
          *engine, step / 3, 100 * step,
          [&](size_t size, unsigned seed) { return store.allocate(size, seed); },
          [&](int64_t in_use, Act act) {
            // What forward is still computing with, and could never fit, is not counted yet.
            const int64_t uncounted = act == Act::kSave && in_use > budget ? in_use : 0;
            EXPECT_LE(store.alive, std::max(budget + uncounted, in_use));
          });
      EXPECT_EQ(store.alive + store.copies, 0);
      const Report report = engine->report();
      EXPECT_EQ(report.bytes_written > 0, report.bytes_saved > budget);
    }
  }
}

TEST(OffloadEngine, WritesThatFailLateLoseNothing) {
  auto owned = std::make_unique<SluggishStore>();
  SluggishStore& store = *owned;
  store.fail_every = 3;
  const auto engine = Engine::create(1500, std::move(owned));
  for (unsigned step = 0; step < 30; ++step) {
    random_step(
        *engine, step / 3, 100 * step,
        [&](size_t size, unsigned seed) { return store.allocate(size, seed); },
        [](int64_t, Act) {});
    EXPECT_EQ(store.alive + store.copies, 0);
    EXPECT_EQ(engine->take_warning(), step == 0 ? "no room" : "");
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
        random_step(*engine, step / 2, seed, allocate, [](int64_t, Act) {});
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
