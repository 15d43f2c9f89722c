#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "passes/assumptions.h"
#include "tilewright/argument.h"

namespace tilewright::cuda {

#include "backends/cuda/prelude/abi.h"

/// How to work out a kernel's grids, memory and parameters from its arguments.
struct LaunchSpec;

struct Code {
  /// One file of CUDA C++17 that includes nothing, for sm_80 and later. NVRTC needs
  /// -default-device for it. None of the kernel author's text is in it.
  std::string source;
  /// The names of its kernels.
  std::vector<std::string> entries;
  /// The Check or Print for each site that a message names.
  std::vector<const ir::Node*> sites;
  /// It owns the graph, and so keeps `sites` valid.
  std::shared_ptr<const LaunchSpec> spec;
  /// They say which calls this variant serves.
  std::shared_ptr<const passes::Assumptions> assumptions;
  /// Whether the code sends messages, or has an atomic that may take the mailbox's lock.
  bool uses_mailbox = false;
};

/// Takes a kernel that has been made safe, and lowers a copy of it for calls like `example`.
Code generate(const ir::Graph& safe, const passes::Layout& layout,
              std::span<const Argument> example);

/// What one device can run.
struct Limits {
  int multiprocessors = 0;
  int64_t shared_bytes = 0;  ///< The most that a block can opt in to.
};

/// One launch, on a grid of one dimension.
struct Launch {
  int entry = 0;
  int64_t blocks = 0;  ///< From 1 to 2^31 - 1.
  int threads = 0;
  int64_t shared_bytes = 0;
  std::vector<int64_t> words;  ///< The entry's only parameter.
};

/// The launches of one call.
class Plan {
 public:
  /// Throws ArgumentError if scratch and queues do not fit in shared memory.
  Plan(const Code& code, std::span<const Argument> arguments, const Limits& limits);

  /// Device memory that the launches need until the last has ended. Often none.
  int64_t workspace_bytes() const { return workspace_bytes_; }

  /// To be run in order on one stream. The two addresses are the device's, and the workspace is
  /// aligned to 256 bytes. `mailbox` serves sites and narrow atomics alone. Its messages will carry
  /// `sender`.
  std::vector<Launch> launches(uint64_t workspace, uint64_t mailbox, int64_t sender) &&;

 private:
  std::vector<Launch> stages_;
  std::vector<int64_t> words_;
  std::vector<int64_t> table_;
  int64_t workspace_bytes_ = 0;
  int upload_entry_ = 0;
};

}  // namespace tilewright::cuda
