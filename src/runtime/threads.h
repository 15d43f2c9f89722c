#pragma once

#include <functional>

namespace tilewright::runtime {

/// OpenMP's thread count, which PyTorch shares. It is 1 without OpenMP, and in a forked child,
/// where the parent's pool is gone but OpenMP would still wait for it.
int thread_count();

/// Calls `work` with each thread's number, on at most `thread_count()` threads. The caller is 0.
void on_each_thread(const std::function<void(int)>& work);

}  // namespace tilewright::runtime
