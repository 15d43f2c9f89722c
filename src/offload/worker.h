#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace tilewright::offload {

/// A thread that runs jobs in order. It exists only from the first job until `rest`.
class Worker {
 public:
  /// Long work should look at `cancelled` now and then.
  using Work = std::function<void(const std::atomic<bool>& cancelled)>;

  /// Queued while it is constructed, and cancelled when it is destroyed.
  class Job {
   public:
    Job(Worker& worker, Work work);
    ~Job();

    bool done() const;

    /// Jumps the queue, waits, and throws what the work threw.
    void finish();

   private:
    friend class Worker;

    Worker& worker_;
    Work work_;
    std::atomic<bool> cancelled_ = false;
    bool done_ = false;
    std::exception_ptr failure_;
  };

  ~Worker() { rest(); }

  /// Waits for the jobs, and ends the thread.
  void rest();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job*> queue_;
  bool resting_ = false;
  std::thread thread_;
};

}  // namespace tilewright::offload
