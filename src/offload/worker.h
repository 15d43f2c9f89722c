#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace tilewright::offload {

/// Names the calling thread, and leaves signals to the program's own threads.
void become_background_thread();

/// A thread that runs jobs in order. It exists only from the first job until `stop`.
class IoWorker {
 public:
  /// Long work should check `cancelled` regularly.
  using Work = std::function<void(const std::atomic<bool>& cancelled)>;

  /// The constructor queues the job, and the destructor cancels it.
  class Job {
   public:
    Job(IoWorker& worker, Work work);
    ~Job();

    bool done() const;

    /// Moves the job to the front of the queue, waits for it, and rethrows its exception.
    void finish();

   private:
    friend class IoWorker;

    IoWorker& worker_;
    Work work_;
    std::atomic<bool> cancelled_ = false;
    bool done_ = false;
    std::exception_ptr failure_;
  };

  ~IoWorker() { stop(); }

  /// Waits for the jobs, and ends the thread.
  void stop();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job*> queue_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tilewright::offload
