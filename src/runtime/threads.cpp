#include "runtime/threads.h"

#ifdef TILEWRIGHT_OPENMP
#include <pthread.h>

// Every OpenMP runtime has GCC's entry points. Unlike a pragma, they leave the choice of runtime to
// the linker, so that a build with Clang can share PyTorch's.
extern "C" {
void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_max_threads();
int omp_get_thread_num();
int omp_in_parallel();
}
#endif

namespace tilewright::runtime {

#ifdef TILEWRIGHT_OPENMP

namespace {

bool forked = false;
[[maybe_unused]] const int kWatchingForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

int thread_count() { return forked || omp_in_parallel() ? 1 : omp_get_max_threads(); }

// This always uses the whole team, since OpenMP ends and starts threads to change a team's size.
void on_each_thread(const std::function<void(int)>& work) {
  using Work = std::function<void(int)>;
  GOMP_parallel([](void* data) { (*static_cast<Work*>(data))(omp_get_thread_num()); },
                const_cast<Work*>(&work), 0, 0);
}

#else

int thread_count() { return 1; }
void on_each_thread(const std::function<void(int)>& work) { work(0); }

#endif

}  // namespace tilewright::runtime
