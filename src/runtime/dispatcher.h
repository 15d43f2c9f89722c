#pragma once

#include "runtime/specialisation.h"
#include "tilewright/kernel.h"

namespace tilewright::runtime {

/// Finds the specialisation of a kernel that suits a call.
class Dispatcher {
 public:
  /// Of each parameter, only the name and whether it is a constant are given.
  Dispatcher(std::string name, std::vector<ir::Parameter> parameters)
      : name(std::move(name)), parameters(std::move(parameters)) {}

  /// Refuses arguments that no specialisation could take.
  void check_arguments(Arguments arguments) const;

  /// Calls `record` to define the kernel if no specialisation suits.
  Specialisation& specialise(Arguments arguments, const std::function<void()>& record);

  /// For front ends that launch a C++ kernel with a Host of their own.
  static const std::shared_ptr<Dispatcher>& of(const Kernel& kernel) { return kernel.dispatcher_; }
  static const std::function<void()>& definition_of(const Kernel& kernel) { return kernel.record_; }

  const std::string name;
  const std::vector<ir::Parameter> parameters;

 private:
  AppendOnlyList<Specialisation> specialisations_;
};

}  // namespace tilewright::runtime
