// The disk store, both as Linux runs it and as systems without its extensions do.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __GLIBC__
#include <malloc.h>
#include <sys/prctl.h>
#endif

#include "offload/checksum.h"
#include "offload_support.h"
#include "runtime/files.h"
#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

class OffloadDisk : public testing::TestWithParam<Io> {
 protected:
  /// Stores a block, in a file that the test can reach as `descriptor`.
  std::unique_ptr<StoredCopy> store_first(const Block& block) {
    descriptor = open("/dev/null", O_RDONLY);  // the lowest that is free
    close(descriptor);
    std::unique_ptr<StoredCopy> copy = store->write(block.bytes(), 0);
    copy->finish(0);
    return copy;
  }

  static Block reload(StoredCopy& copy) {
    Block block = block_of(copy.read(0));
    copy.finish(0);
    return block;
  }

  struct stat file_status() const {
    struct stat status = {};
    EXPECT_EQ(fstat(descriptor, &status), 0);
    return status;
  }

  const runtime::TemporaryFolder folder{default_folder()};
  const std::unique_ptr<Store> store = disk_store({folder.path(), true, GetParam()});
  int descriptor = -1;
};

TEST_P(OffloadDisk, BytesReturnWithTheirAlignment) {
  for (const size_t skew : {0, 1, 64, 4095}) {
    std::vector<std::pair<size_t, std::unique_ptr<StoredCopy>>> copies;
    for (const size_t size : {0, 1, 4095, 4096, 4097, 12288, 70001}) {
      const Block block = noisy_block(size, size, skew);
      copies.emplace_back(size, store->write(block.bytes(), 0)).second->finish(0);
    }
    for (const auto& [size, copy] : copies) {
      const Block block = reload(*copy);
      EXPECT_TRUE(holds_noise(block, size, size)) << size << " bytes at " << skew;
      EXPECT_EQ(reinterpret_cast<uintptr_t>(block.memory.get()) % kBlock, skew);
    }
  }
}

TEST_P(OffloadDisk, ALargeStorageGoesInPieces) {
  const Block block = noisy_block((17 << 20) + 5, 1, 64);
  const Block reloaded = reload(*store_first(block));
  EXPECT_EQ(std::memcmp(reloaded.memory.get(), block.memory.get(), block.size), 0);
}

TEST_P(OffloadDisk, TheFileIsPrivateNamelessAndReused) {
  const Block block = noisy_block(3 * kBlock, 1);
  store_first(block);
  for (int step = 0; step < 5; ++step) store->write(block.bytes(), 0)->finish(0);
  EXPECT_TRUE(fs::is_empty(folder.path()));
  EXPECT_EQ(file_status().st_mode & 0777, 0600);
  EXPECT_EQ(file_status().st_size, block.size);
  store->clear();
  EXPECT_EQ(fcntl(descriptor, F_GETFD), -1);
}

TEST_P(OffloadDisk, ADamagedFileIsAnError) {
  const std::unique_ptr<StoredCopy> copy = store_first(noisy_block(2 * kBlock, 1));
  ASSERT_EQ(pwrite(descriptor, noisy_block(kBlock, 2).memory.get(), kBlock, 0), kBlock);
  EXPECT_THROW(reload(*copy), StaleTensorError);
  ASSERT_EQ(ftruncate(descriptor, kBlock), 0);
  EXPECT_THROW(reload(*copy), Error);
}

#ifdef __linux__
TEST_P(OffloadDisk, ThePageCacheKeepsNothing) {
  const Block block = noisy_block(1 << 20, 1);
  const auto cached_pages = [&] {
    std::vector<unsigned char> pages(block.size / getpagesize());
    void* const view = mmap(nullptr, block.size, PROT_READ, MAP_SHARED, descriptor, 0);
    EXPECT_EQ(mincore(view, block.size, pages.data()), 0);
    munmap(view, block.size);
    return std::ranges::count_if(pages, [](unsigned char page) { return page & 1; });
  };
  const std::unique_ptr<StoredCopy> copy = store_first(block);
  if (GetParam() == Io::kPortable) {
    EXPECT_EQ(fcntl(descriptor, F_GETFL) & O_DIRECT, 0);
  }
  EXPECT_EQ(cached_pages(), 0);
  reload(*copy);
  EXPECT_EQ(cached_pages(), 0);
}
#endif

INSTANTIATE_TEST_SUITE_P(, OffloadDisk, testing::Values(Io::kNative, Io::kPortable),
                         [](auto test) { return test.index == 0 ? "Native" : "Portable"; });

TEST(OffloadFile, ATransferThatIsRefusedAsDirectIsBuffered) {
  const SpillFile file(default_folder());
  const Block misaligned = noisy_block(kBlock, 1, 1), target = noisy_block(kBlock, 2);
  file.write(misaligned.bytes(), 1);
  file.read(target.bytes(), 1);
  EXPECT_TRUE(holds_noise(target, kBlock, 1));
}

#ifdef __GLIBC__
/// Without huge pages, since the kernel may at any moment fill a hole to make one.
class OffloadHeap : public testing::Test {
  void SetUp() override { prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0); }
  void TearDown() override { prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0); }
};

TEST_F(OffloadHeap, HolesGoBackToTheSystemWithOrWithoutProc) {
  constexpr size_t kSize = 100'000;  // too small to be mapped
  for (const char* statistics : {"/proc/self/statm", "/absent"}) {
    std::vector<std::vector<char>> blocks;
    for (int index = 0; index < 9; ++index) blocks.emplace_back(kSize, 1);
    std::ranges::sort(blocks, {}, [](const auto& block) { return block.data(); });
    const uintptr_t inside =
        round_up(reinterpret_cast<uintptr_t>(&blocks[4][kSize / 4]), getpagesize());
    if (malloc_usable_size(blocks[4].data()) == kSize) GTEST_SKIP() << "a sanitizer's malloc";
    const auto is_resident = [&] {
      unsigned char page = 0;
      EXPECT_EQ(mincore(reinterpret_cast<void*>(inside), 1, &page), 0);
      return (page & 1) != 0;
    };
    blocks.erase(blocks.begin() + 1, blocks.end() - 1);
    EXPECT_TRUE(is_resident());
    HeapTrimmer(statistics).trim_if_near_peak();
    EXPECT_FALSE(is_resident());
  }
}
#endif

TEST(OffloadFile, FreeSpaceIsTakenFirstFitAndMerged) {
  std::minstd_rand random(1);
  FreeList list(200);
  std::string cells(200, '.');
  std::vector<std::pair<int64_t, int64_t>> taken;
  for (int turn = 0; turn < 2000; ++turn) {
    const int64_t size = 1 + random() % 30;
    const size_t gap = cells.find(std::string(size, '.'));
    ASSERT_EQ(list.take(size).value_or(-1), static_cast<int64_t>(gap));
    if (gap != std::string::npos) {
      cells.replace(gap, size, size, '#');
      taken.emplace_back(gap, size);
      continue;
    }
    std::swap(taken[random() % taken.size()], taken.back());
    const auto [offset, length] = taken.back();
    taken.pop_back();
    list.give_back(offset, length);
    cells.replace(offset, length, length, '.');
  }
}

TEST(OffloadFile, TheChecksumSeesEveryBitAndTheLength) {
  std::vector<std::byte> bytes(77);
  std::set<uint64_t> digests = {checksum(bytes), checksum(std::span(bytes).first(76))};
  for (size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    bytes[bit / 8] = std::byte{1} << bit % 8;
    digests.insert(checksum(bytes));
    bytes[bit / 8] = {};
  }
  EXPECT_EQ(digests.size(), 2 + 8 * bytes.size());
}

}  // namespace
}  // namespace tilewright::offload
