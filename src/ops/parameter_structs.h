#pragma once

// Structs of kernel parameters. Parameters that several kernels take in the same order are declared
// once, as a struct. The kernel itself still has a flat list, with one parameter for each member.

#include <any>
#include <sstream>
#include <tuple>

#include "tilewright/kernel.h"

/// Goes last in a struct of parameters, and names its members in the order of their declaration.
#define TILEWRIGHT_PARAMETERS(...)                    \
  static constexpr const char* kNames = #__VA_ARGS__; \
  auto members() const {                              \
    const auto& [__VA_ARGS__] = *this;                \
    return std::tuple(__VA_ARGS__);                   \
  }

namespace tilewright::ops {

/// The members of a struct of parameters as a tuple. Any other value gives a tuple of itself.
template <class T>
auto members_of(const T& value) {
  if constexpr (requires { T::kNames; }) {
    return value.members();
  } else {
    return std::tuple<T>(value);
  }
}

/// The names of a struct's members, with commas between them. Null for any other type.
template <class T>
const char* member_names() {
  if constexpr (requires { T::kNames; }) return T::kNames;
  return nullptr;
}

/// One tuple of `values`, in which each struct of parameters is replaced by its members.
template <class... Values>
auto flatten(const Values&... values) {
  return std::tuple_cat(members_of(values)...);
}

/// A null pointer whose type lists the flattened types, so that a function can deduce them.
template <class... Values>
constexpr decltype(flatten(std::declval<Values>()...))* kFlatTypes = nullptr;

/// Builds a `T` from as many values as it has members, and advances `next` past them.
template <class T, class... Members>
T unflatten(const std::any*& next, std::tuple<Members...>*) {
  return T{std::any_cast<Members>(*next++)...};
}

template <class... Parameters, class... Flat>
auto with_flat_parameters(void (*body)(const Parameters&...), std::tuple<Flat...>*) {
  return [body](Flat... flat) {
    const std::any values[] = {flat...};
    const std::any* next = values;
    std::apply(body, std::tuple{unflatten<Parameters>(next, kFlatTypes<Parameters>)...});
  };
}

/// A kernel whose `body` may take structs of parameters. `names` are those of its other parameters.
template <class... Parameters>
Kernel make_kernel(std::string name, void (*body)(const Parameters&...),
                   const std::vector<std::string>& names = {}) {
  std::vector<std::string> flat_names;
  size_t next = 0;
  for (const char* members : {member_names<Parameters>()...}) {
    std::istringstream words(members ? members : names.at(next++));
    for (std::string word; std::getline(words >> std::ws, word, ',');) flat_names.push_back(word);
  }
  return {std::move(name), flat_names, with_flat_parameters(body, kFlatTypes<Parameters...>)};
}

}  // namespace tilewright::ops
