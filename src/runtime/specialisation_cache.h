#pragma once

#include "runtime/specialisation.h"
#include "tilewright/kernel.h"

namespace tilewright::runtime {

/// The signature of a kernel, and the specialisations that have been made from its C++ definition.
/// None is ever dropped, so a launch needs neither a lock nor a reference count.
class SpecialisationCache {
 public:
  /// `constants` says which parameters are compile-time constants.
  SpecialisationCache(std::string name, const std::vector<std::string>& parameter_names,
                      const std::vector<bool>& constants);

  void check_count(size_t arguments) const;

  /// Refuses arguments that no specialisation could take.
  void check_arguments(Arguments arguments) const;

  /// Calls `record` to define the kernel if no specialisation accepts the arguments.
  Specialisation& specialise(Arguments arguments, const std::function<void()>& record);

  /// For front ends that launch a C++ kernel with a Host of their own.
  static const std::shared_ptr<SpecialisationCache>& of(const Kernel& kernel) {
    return kernel.specialisations_;
  }
  static const std::function<void()>& definition_of(const Kernel& kernel) { return kernel.record_; }

  const std::string name;
  std::vector<ir::Parameter> parameters;  ///< Only their names, and which are constants.

 private:
  AppendOnlyList<Specialisation> specialisations_;
};

}  // namespace tilewright::runtime
