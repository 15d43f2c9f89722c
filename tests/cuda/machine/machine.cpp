// Runs a grid in the least helpful order that CUDA allows. Blocks take turns, in a seeded order.
// Within one, each warp runs all the way to the next barrier before another starts, and each of its
// threads to the warp's next shuffle. So whatever a barrier does not order goes wrong.

#include "machine.h"

#include <sys/mman.h>

#include <algorithm>
#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>

namespace emulation {

Position position;
const Launch* running;
Thread* current;

namespace {

constexpr int kMostThreads = 1024;
constexpr size_t kStackBytes = 576 << 10;  // a GPU's thread can have 512 KiB
constexpr size_t kSharedBytes = 256 << 10;
constexpr size_t kGuardBytes = 64 << 10;
constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

const Kernel* kernel;
Thread threads[kMostThreads];
Fiber scheduler;
std::mt19937_64 random;
sigjmp_buf way_out;
char failure[512];

/// Memory that faults just before its start and just after its end.
char* guarded(size_t bytes) {
  auto* base = static_cast<char*>(mmap(nullptr, bytes + 2 * kGuardBytes, PROT_NONE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  mprotect(base + kGuardBytes, bytes, PROT_READ | PROT_WRITE);
  return base + kGuardBytes;
}

/// Each number below `count` once, in a random order.
template <class Visit>
void in_any_order(uint64_t count, Visit visit) {
  uint64_t step = random() % count;
  while (std::gcd(step, count) != 1) ++step;
  uint64_t index = random() % count;
  for (uint64_t i = 0; i < count; ++i, index = (index + step) % count) visit(index);
}

void suspend(Wait wait, int line) {
  current->wait = wait;
  current->line = line;
  current->fiber.switch_to(scheduler);
}

void thread_body() {
  kernel->thread(running->parameters);
  suspend(Wait::End, 0);
}

void require_together(const Thread& thread, const Thread& other) {
  if (thread.wait == other.wait && thread.line == other.line) return;
  constexpr const char* kPlaces[] = {"",       "a shuffle", "an ldmatrix",
                                     "an mma", "a barrier", "its end"};
  position.thread = static_cast<int>(&thread - threads);
  fail(thread.line, "threads diverge: it is at %s, and thread %d at %s (line %d)",
       kPlaces[int(thread.wait)], int(&other - threads), kPlaces[int(other.wait)], other.line);
}

void shuffle(Thread* warp) {
  unsigned values[kWarp];
  for (int lane = 0; lane < kWarp; ++lane) values[lane] = warp[lane].value;
  for (int lane = 0; lane < kWarp; ++lane) warp[lane].value = values[lane ^ warp[lane].flip];
}

void run_to_barrier(Thread* warp) {
  for (;;) {
    const uint64_t order = random();
    for (unsigned turn = 0; turn < kWarp; ++turn) {
      current = warp + (turn * (order | 1) + (order >> 32)) % kWarp;
      position.thread = static_cast<int>(current - threads);
      scheduler.switch_to(current->fiber);
    }
    for (int lane = 1; lane < kWarp; ++lane) require_together(warp[lane], warp[0]);
    switch (warp->wait) {
      case Wait::Shuffle: shuffle(warp); break;
      case Wait::LoadMatrices: load_matrices(warp); break;
      case Wait::Mma: multiply(warp); break;
      default: return;
    }
  }
}

void run_block() {
  static char* stacks[kMostThreads];
  const unsigned count = running->threads;
  std::memset(position.shared_memory, kGarbage, running->shared_bytes);
  for (unsigned i = 0; i < count; ++i) {
    if (!stacks[i]) stacks[i] = guarded(kStackBytes);
    // Staggered, or the tops of all stacks would fight for the same lines of the cache.
    threads[i].fiber.start(stacks[i], kStackBytes - i % 64 * 320, thread_body);
    threads[i].copies.clear();
    threads[i].committed = 0;
  }
  do {
    in_any_order(count / kWarp, [](uint64_t warp) { run_to_barrier(threads + warp * kWarp); });
    unsigned votes = 0;
    for (unsigned i = 0; i < count; ++i) {
      require_together(threads[i], threads[0]);
      votes |= threads[i].value;
    }
    for (unsigned i = 0; i < count; ++i) threads[i].value = votes;
  } while (threads[0].wait != Wait::End);
}

void run_grid() {
  static char* const shared_end = guarded(kSharedBytes) + kSharedBytes;
  position = {0, 0, running->blocks, shared_end - (running->shared_bytes + 15) / 16 * 16};
  if (running->threads % kWarp != 0) fail(0, "the machine runs whole warps only");
  random.seed(running->seed);
  forget_constants();
  in_any_order(running->blocks, [](uint64_t block) {
    position.block = static_cast<long long>(block);
    run_block();
  });
  check_constants();
}

void on_signal(int signal, siginfo_t* info, void*) {
  fail(0, "%s at %p; shared memory is %u bytes at %p", strsignal(signal), info->si_addr,
       running->shared_bytes, static_cast<void*>(position.shared_memory));
}

}  // namespace

void fail(int line, const char* format, ...) {
  const int used =
      std::snprintf(failure, sizeof(failure), "block %lld, thread %d, line %d: ", position.block,
                    position.thread, line);
  va_list values;
  va_start(values, format);
  std::vsnprintf(failure + used, sizeof(failure) - used, format, values);
  va_end(values);
  siglongjmp(way_out, 1);
}

const char* run(const Kernel& what, const Launch& launch) {
  kernel = &what;
  running = &launch;
  failure[0] = '\0';
  struct sigaction handler = {};
  handler.sa_sigaction = on_signal;
  handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
  static struct sigaction earlier[NSIG];
  for (const int signal : kSignals) sigaction(signal, &handler, &earlier[signal]);
  if (sigsetjmp(way_out, true) == 0) run_grid();
  for (const int signal : kSignals) sigaction(signal, &earlier[signal], nullptr);
  return failure[0] ? failure : nullptr;
}

bool barrier_or(bool vote, int line) {
  current->value = vote;
  suspend(Wait::Barrier, line);
  return current->value != 0;
}

unsigned shuffle_xor(unsigned x, int flip, int line) {
  if (flip < 0 || flip >= kWarp) fail(line, "a shuffle by %d leaves the warp", flip);
  current->value = x;
  current->flip = flip;
  suspend(Wait::Shuffle, line);
  return current->value;
}

void load_matrices(unsigned* x, const void* row, bool transposed, int line) {
  check_access(row, 16, Access::SharedLoad, line);
  current->matrices = x;
  current->row = row;
  current->transposed = transposed;
  suspend(Wait::LoadMatrices, line);
}

void mma(float* c, const unsigned* a, const unsigned* b, bool bfloat, int line) {
  current->c = c;
  current->a = a;
  current->b = b;
  current->bfloat = bfloat;
  suspend(Wait::Mma, line);
}

}  // namespace emulation
