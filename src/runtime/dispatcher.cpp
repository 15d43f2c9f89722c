#include "runtime/dispatcher.h"

#include "support/text.h"

namespace tilewright::runtime {

void Dispatcher::check_arguments(Arguments arguments) const {
  if (arguments.size() != parameters.size()) {
    throw ArgumentError(
        cat(name, " takes ", parameters.size(), " arguments, not ", arguments.size()));
  }
  for (size_t i = 0; i < arguments.size(); ++i) check_argument(parameters[i].name, arguments[i]);
}

Specialisation& Dispatcher::specialise(Arguments arguments, const std::function<void()>& record) {
  check_arguments(arguments);
  Specialisation* known =
      specialisations_.find([&](const Specialisation& s) { return s.accepts(arguments); });
  return known ? known->tuned_for(arguments)
               : specialisations_.emplace(name, parameters, arguments, record);
}

}  // namespace tilewright::runtime
