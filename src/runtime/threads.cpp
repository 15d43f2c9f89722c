#include "runtime/threads.h"

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>
#endif

namespace tilewright::runtime {

#ifdef _OPENMP

namespace {

bool forked = false;
[[maybe_unused]] const int kWatchingForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

int thread_count() { return forked || omp_in_parallel() ? 1 : omp_get_max_threads(); }

// Always the whole team: OpenMP would end and start threads to change its size.
void on_each_thread(const std::function<void(int)>& work) {
#pragma omp parallel
  work(omp_get_thread_num());
}

#else

int thread_count() { return 1; }
void on_each_thread(const std::function<void(int)>& work) { work(0); }

#endif

}  // namespace tilewright::runtime
