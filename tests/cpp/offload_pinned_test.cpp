// The pinned store's ordering, against the driver's double. There work runs only when something
// waits for it, so each test lets one stream race ahead, and a missing event gives wrong bytes.

#include <list>

#include "double.h"
#include "offload/pinned_store.h"
#include "offload_support.h"
#include "tilewright/error.h"

#ifdef __linux__

namespace tilewright::offload {
namespace {

using cuda::driver;

class OffloadPinned : public testing::Test {
 protected:
  static constexpr size_t kSize = 1000, kMostSeen = 256;
  static constexpr int kLayers = 20;

  OffloadPinned() {
    for (Stream* const stream : {&compute, &other}) {
      driver().create_stream(reinterpret_cast<cuda::Stream*>(stream), cuda::kStreamNonBlocking);
    }
    driver().allocate_host(reinterpret_cast<void**>(&seen_), kMostSeen * kSize, 0);
    held_before_ = held();
    store = std::make_unique<PinnedStore>(0, [this](size_t, Stream) { return allocate(); });
  }

  ~OffloadPinned() override {
    store.reset();
    EXPECT_EQ(held(), held_before_);
    driver().free_host(seen_);
    for (const Stream stream : {compute, other}) driver().destroy_stream(raw(stream));
    EXPECT_STREQ(double_complaint(), "");
  }

  static cuda::Stream raw(Stream stream) { return reinterpret_cast<cuda::Stream>(stream); }

  static std::vector<long> held() {
    return {double_count("streams"), double_count("events"), double_count("host bytes")};
  }

  /// As PyTorch's allocator does, it hands out a freed block at once, whatever is still queued.
  std::shared_ptr<Storage> allocate() {
    if (free_.empty()) free_.push_back(blocks_.emplace_back(kSize).data());
    std::byte* const start = free_.back();
    free_.pop_back();
    return storage_of({{start, [this](std::byte* freed) { free_.push_back(freed); }}, kSize});
  }

  /// As `empty_cache` does with expandable segments: it waits only for the blocks' own stream.
  void unmap_free_blocks() {
    driver().synchronize_stream(raw(compute));
    for (const std::byte* block : std::exchange(free_, {})) double_unmap(block, kSize);
  }

  std::shared_ptr<Engine> engine_for(int units) {
    return Engine::create(units * kSize, std::make_unique<PinnedStore>(
                                             0, [this](size_t, Stream) { return allocate(); }));
  }

  std::vector<Engine::SaveHandle> forward(Engine& engine, int first_value) {
    std::vector<Engine::SaveHandle> graph;
    graph.reserve(kLayers);
    engine.begin_forward();
    for (int layer = 0; layer < kLayers; ++layer) {
      const Block output = block_of(produce(first_value + layer));
      graph.push_back(engine.save(storage_of(output), "", compute));
    }
    engine.end_forward(compute);
    return graph;
  }

  void step(Engine& engine, int first_value) {
    std::vector<Engine::SaveHandle> graph = forward(engine, first_value);
    for (int layer = kLayers; layer-- > 0; graph.pop_back()) {
      consume(*graph.back().load(compute), first_value + layer, compute);
    }
  }

  static cuda::Address address(const Storage& storage) {
    return reinterpret_cast<cuda::Address>(storage.bytes().data());
  }

  std::shared_ptr<Storage> produce(unsigned char value) {
    std::shared_ptr<Storage> storage = allocate();
    driver().fill(address(*storage), value, kSize, raw(compute));
    return storage;
  }

  /// Queues a read of `storage`, which `check` compares with `value`.
  void consume(const Storage& storage, unsigned char value, Stream stream) {
    driver().copy_to_host(seen_ + expected_.size(), address(storage), kSize, raw(stream));
    expected_.insert(expected_.end(), kSize, value);
  }

  void check() {
    for (const Stream stream : {other, compute}) driver().synchronize_stream(raw(stream));
    ASSERT_FALSE(expected_.empty());
    for (size_t look = 0; look < expected_.size(); look += kSize) {
      EXPECT_EQ(std::count(seen_ + look, seen_ + look + kSize, expected_[look]), kSize)
          << "look " << look / kSize << " wants " << +expected_[look] << ", not " << +seen_[look];
    }
    expected_.clear();
  }

  std::unique_ptr<StoredCopy> stored(unsigned char value) {
    std::unique_ptr<StoredCopy> copy = store->write(produce(value)->bytes(), compute);
    copy->finish(compute);
    return copy;
  }

  void reload_and_consume(StoredCopy& copy, unsigned char value, Stream stream) {
    const std::shared_ptr<Storage> storage = copy.read(stream);
    copy.finish(stream);
    consume(*storage, value, stream);
  }

  /// Lets the copy's transfer run now, with only what it waits for.
  void hurry(StoredCopy& copy) { copy.finish(other).finish(); }

  const cuda::OnGpu on_gpu{cuda::Gpu::at(0)};
  Stream compute = 0, other = 0;
  std::unique_ptr<Store> store;

 private:
  std::list<std::vector<std::byte>> blocks_;
  std::vector<std::byte*> free_;
  unsigned char* seen_ = nullptr;
  std::vector<unsigned char> expected_;
  std::vector<long> held_before_;
};

TEST_F(OffloadPinned, AWriteWaitsForItsProducer) {
  const auto source = produce(1);
  const auto copy = store->write(source->bytes(), compute);
  EXPECT_FALSE(copy->done());
  hurry(*copy);
  EXPECT_TRUE(copy->done());
  reload_and_consume(*copy, 1, compute);
  check();
}

TEST_F(OffloadPinned, TheSourceIsReusedOnlyAfterTheWrite) {
  const auto copy = stored(1);
  const auto successor = produce(2);
  driver().synchronize_stream(raw(compute));
  reload_and_consume(*copy, 1, compute);
  check();
}

TEST_F(OffloadPinned, AReadForAnotherStreamWaitsForTheWrite) {
  const auto source = produce(1);
  const auto copy = store->write(source->bytes(), compute);
  copy->finish(compute);
  reload_and_consume(*copy, 1, other);
  check();
}

TEST_F(OffloadPinned, AReadWaitsForTheLastUserOfItsTarget) {
  const auto copy = stored(1);
  consume(*produce(2), 2, compute);
  const auto target = copy->read(compute);
  hurry(*copy);
  check();
}

TEST_F(OffloadPinned, ABufferIsReusedOnlyAfterItsRead) {
  auto copy = stored(1);
  hurry(*copy);
  const auto source = produce(2), target = copy->read(other);
  copy.reset();
  copy = store->write(source->bytes(), compute);
  copy->finish(compute).finish();
  consume(*target, 1, other);
  check();
}

TEST_F(OffloadPinned, ACancelledReadDoesNotLandInItsTargetsSuccessor) {
  auto copy = stored(1);
  copy->read(compute);
  copy.reset();
  const auto successor = produce(2);
  driver().synchronize_stream(raw(compute));
  driver().synchronize_context();
  consume(*successor, 2, compute);
  check();
}

TEST_F(OffloadPinned, MemoryThatCannotBePinnedIsAnError) {
  double_set("cuMemHostAlloc", cuda::kOutOfMemory);
  EXPECT_THROW(stored(1), Error);
  double_set("cuMemHostAlloc", 0);
  reload_and_consume(*stored(2), 2, compute);
  check();
}

TEST_F(OffloadPinned, TheFakeDriverRejectsUnmappingDuringACopy) {
  const auto copy = store->write(produce(1)->bytes(), compute);
  unmap_free_blocks();
  EXPECT_STREQ(double_complaint(), "memory was unmapped under a copy");
}

TEST_F(OffloadPinned, TheMemoryOfACancelledTransferCanBeUnmapped) {
  store->write(produce(1)->bytes(), compute);
  unmap_free_blocks();
  stored(2)->read(compute);
  unmap_free_blocks();
  EXPECT_STREQ(double_complaint(), "");
}

TEST_F(OffloadPinned, MemoryThatAStepHasFreedCanBeUnmapped) {
  for (const int units : {0, 3, 8}) {
    const auto engine = engine_for(units);
    for (int repeat = 0; repeat < 2; ++repeat) {
      for (auto graph = forward(*engine, 0); !graph.empty(); unmap_free_blocks()) {
        if (graph.size() % 3 != 0) graph.back().load(compute);  // the others are dead branches
        graph.pop_back();
      }
    }
    EXPECT_STREQ(double_complaint(), "") << units;
  }
}

TEST_F(OffloadPinned, StepsNeverStopTheHostAndPinOnlyOnce) {
  for (const int units : {0, 1, 3, 8}) {
    const long pinnings = double_count("cuMemHostAlloc");
    const auto engine = engine_for(units);
    for (int number = 0; number < 3; ++number) {
      const long stalls = double_count("stalls");
      step(*engine, number * kLayers);
      EXPECT_EQ(double_count("stalls"), stalls);
      check();
      driver().synchronize_context();
      const Report report = engine->report();
      EXPECT_GE(report.bytes_read, (kLayers - units) * kSize);
      EXPECT_LE(report.peak_resident, std::max(units, 1) * kSize);
      EXPECT_EQ(report.predicted_backward_wait.has_value(), number > 0);
    }
    EXPECT_EQ(double_count("cuMemHostAlloc"), pinnings + 1);
  }
}

TEST_F(OffloadPinned, TheHostRunsManyStepsAheadAndKeepsFewRecords) {
  const auto engine = engine_for(3);
  const long stalls = double_count("stalls");
  std::vector<long> events;
  for (int number = 0; number < 10; ++number) {
    step(*engine, number * kLayers);
    events.push_back(double_count("events"));
  }
  EXPECT_EQ(double_count("stalls"), stalls);
  EXPECT_LE(events[9], events[4]);
  check();
}

TEST_F(OffloadPinned, AHostThatIsAlwaysAStepAheadStillGetsAPlan) {
  const auto engine = engine_for(3);
  step(*engine, 0);
  const Timestamp end_of_first = store->now(compute);
  step(*engine, kLayers);
  end_of_first();
  const long waits = double_count("cuEventSynchronize");
  step(*engine, 2 * kLayers);
  EXPECT_EQ(double_count("cuEventSynchronize"), waits);
  EXPECT_TRUE(engine->report().predicted_backward_wait.has_value());
  check();
}

TEST_F(OffloadPinned, ANewEpochDoesNotStopTheHostOrTheClock) {
  PinnedStore restless(0, {}, std::chrono::seconds(0));
  std::vector<double> times, expected;
  for (int round = 0; round < 4; ++round) {
    const long stalls = double_count("stalls");
    const Timestamp moment = restless.now(compute), reference = store->now(compute);
    EXPECT_EQ(double_count("stalls"), stalls);
    driver().synchronize_context();
    times.push_back(moment());
    expected.push_back(reference());
  }
  EXPECT_NEAR(times.back() - times.front(), expected.back() - expected.front(), 1e-9);
}

}  // namespace
}  // namespace tilewright::offload

#endif
