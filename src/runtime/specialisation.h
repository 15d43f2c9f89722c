#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "ir/launch_values.h"
#include "runtime/cuda/executable.h"
#include "runtime/launch.h"
#include "runtime/library.h"
#include "support/append_only_list.h"
#include "tilewright/check.h"

namespace tilewright::runtime {

/// A kernel for one set of argument types, constants and static sizes. It is compiled once for each
/// layout and device that it is called with.
class Specialisation {
 public:
  /// Calls `record` to define the kernel for `example`.
  Specialisation(const std::string& name, std::vector<ir::Parameter> parameters, Arguments example,
                 const std::function<void()>& record);

  bool accepts(Arguments arguments) const;

  /// As `accepts`, but whatever the static sizes.
  bool accepts_types(Arguments arguments) const;

  /// Names the first static size that differs in these arguments. Needs `accepts_types(arguments)`.
  std::optional<std::string> changed_size(Arguments arguments) const;

  bool reads(size_t parameter) const { return read_[parameter]; }
  bool writes(size_t parameter) const { return written_[parameter]; }

  struct CheckedCall {
    int device;
    passes::Layout layout;
  };

  /// Makes every check that precedes a launch.
  CheckedCall check_call(Arguments arguments) const;

  /// `stream` matters only if the tensors are on a GPU.
  void launch(Arguments arguments, Host& host, void* stream = nullptr);

  CheckReport check(Arguments arguments, const CheckOptions& options, Host& host) const;

  std::string source(Arguments arguments, std::string_view target) const;

  /// Writes `path` with the extensions .h and .cpp.
  void export_to(const std::filesystem::path& path, Arguments arguments,
                 std::string_view target) const;

  // Tuning.

  /// The tile sizes that the author left to the compiler, as chosen for these arguments.
  std::vector<int64_t> open_tile_sizes(Arguments arguments) const;

  /// The same kernel with other tile sizes.
  std::shared_ptr<Specialisation> rescaled(const passes::TileScales& scales) const;

  /// From now on `tuned_for` gives `tuned` for arguments of about these sizes.
  void prefer(std::shared_ptr<Specialisation> tuned, Arguments arguments);
  Specialisation& tuned_for(Arguments arguments);

 private:
  struct Preference {
    std::vector<int> sizes;
    std::shared_ptr<Specialisation> kernel;
  };

  Specialisation(const Specialisation& untuned, const passes::TileScales& scales);
  void make_safe(const passes::TileScales& scales);

  struct CpuVariant {
    CpuVariant(const ir::Graph& safe, const passes::Layout& layout, const cpu::Target& target);

    passes::Layout layout;
    std::shared_ptr<ir::Graph> lowered;
    cpu::Code code;
    Library library;
  };

  struct GpuVariant {
    GpuVariant(const ir::Graph& safe, const passes::Layout& layout, int device)
        : layout(layout), device(device), executable(safe, layout, device) {}

    passes::Layout layout;
    int device;
    cuda::Executable executable;
  };

  /// Values that follow from a call's arguments, each with the result that it must have.
  struct ExpectedValues {
    ir::LaunchValues values;
    std::vector<std::pair<int, int64_t>> expected;

    /// The index in `expected` of the first value that differs, or -1. `position` is that in a
    /// list.
    int first_unmet(Arguments arguments, int64_t position = 0) const;
  };

  void check_preconditions(Arguments arguments) const;
  void launch_on_cpu(Arguments arguments, const passes::Layout& layout, Host& host);
  const cuda::Executable& executable_for(const passes::Layout& layout, int device);
  std::shared_ptr<ir::Graph> written_as_;  ///< The kernel before any pass.
  passes::TileScales scales_;
  std::shared_ptr<ir::Graph> safe_;
  std::vector<Argument> constants_;
  std::vector<std::pair<const ir::Node*, int64_t>> assumptions_;
  ExpectedValues static_sizes_;  ///< `assumptions_`, ready to evaluate.
  std::vector<passes::Precondition> preconditions_;
  ExpectedValues launch_checks_;  ///< `preconditions_`, ready to evaluate.
  std::vector<bool> read_;
  std::vector<bool> written_;
  AppendOnlyList<CpuVariant> cpu_variants_;
  AppendOnlyList<GpuVariant> gpu_variants_;
  Specialisation* untuned_ = this;
  AppendOnlyList<Preference> preferences_;
};

}  // namespace tilewright::runtime
