#include "runtime/specialisation_cache.h"

#include "support/text.h"

namespace tilewright::runtime {

SpecialisationCache::SpecialisationCache(std::string name,
                                         const std::vector<std::string>& parameter_names,
                                         const std::vector<bool>& constants)
    : name(std::move(name)) {
  using Kind = ir::Parameter::Kind;
  if (parameter_names.size() != constants.size()) {
    throw KernelError({}, cat(this->name, " has ", constants.size(), " parameters, but ",
                              parameter_names.size(), " names"));
  }
  for (size_t i = 0; i < constants.size(); ++i)
    parameters.push_back({parameter_names[i], constants[i] ? Kind::Constant : Kind::None});
}

void SpecialisationCache::check_count(size_t arguments) const {
  if (arguments != parameters.size())
    throw ArgumentError(cat(name, " takes ", parameters.size(), " arguments, not ", arguments));
}

void SpecialisationCache::check_arguments(Arguments arguments) const {
  check_count(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) check_argument(parameters[i].name, arguments[i]);
}

Specialisation& SpecialisationCache::specialise(Arguments arguments,
                                                const std::function<void()>& record) {
  check_arguments(arguments);
  Specialisation* known =
      specialisations_.find([&](const Specialisation& s) { return s.accepts(arguments); });
  return known ? known->tuned_for(arguments)
               : specialisations_.emplace(name, parameters, arguments, record);
}

}  // namespace tilewright::runtime
