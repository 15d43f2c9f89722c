#include "offload/worker.h"

#include <pthread.h>

#include <csignal>
#include <system_error>

#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright::offload {

IoWorker::Job::Job(IoWorker& worker, Work work) : worker_(worker), work_(std::move(work)) {
  const std::lock_guard lock(worker_.mutex_);
  try {
    if (!worker_.thread_.joinable()) worker_.thread_ = std::thread(&IoWorker::serve, &worker_);
  } catch (const std::system_error& error) {
    throw Error(cat("cannot start a thread: ", error.what()));
  }
  worker_.queue_.push_back(this);
  worker_.changed_.notify_all();
}

IoWorker::Job::~Job() {
  cancelled_ = true;
  std::unique_lock lock(worker_.mutex_);
  if (!done_ && std::erase(worker_.queue_, this) == 0) {
    worker_.changed_.wait(lock, [&] { return done_; });
  }
}

bool IoWorker::Job::done() const {
  const std::lock_guard lock(worker_.mutex_);
  return done_;
}

void IoWorker::Job::finish() {
  std::unique_lock lock(worker_.mutex_);
  if (!done_ && std::erase(worker_.queue_, this) > 0) worker_.queue_.push_front(this);
  worker_.changed_.wait(lock, [&] { return done_; });
  if (failure_) std::rethrow_exception(failure_);
}

void IoWorker::stop() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
  stopping_ = false;
}

void become_background_thread() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
#ifdef __linux__
  pthread_setname_np(pthread_self(), "tw-offload");
#endif
}

void IoWorker::serve() {
  become_background_thread();
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Job& job = *queue_.front();
    queue_.pop_front();
    lock.unlock();
    try {
      job.work_(job.cancelled_);
    } catch (...) {
      job.failure_ = std::current_exception();
    }
    lock.lock();
    job.done_ = true;
    changed_.notify_all();
  }
}

}  // namespace tilewright::offload
