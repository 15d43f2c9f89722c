#pragma once

#include <stdexcept>
#include <string>

namespace tilewright {

/// A place in a kernel's source. Columns count characters from 0.
struct Location {
  std::string file;
  int line = 0;
  int column = 0;
  int end_column = 0;
  std::string source;  ///< The text of the line, where it is known.

  /// As a default argument, the place of the call.
  static Location here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line, 0, 0, {}};
  }

  /// Returns "file:line: message", followed by the source line and a caret.
  std::string annotate(const std::string& message) const;
};

/// The base of every error that the caller can correct.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A mistake in a kernel.
class KernelError : public Error {
 public:
  KernelError(const Location& where, const std::string& message) : Error(where.annotate(message)) {}
};

/// An argument, or the data in it, is not what the kernel or function needs.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// A mistake that `Kernel::check` found while running a kernel.
class CheckError : public Error {
 public:
  using Error::Error;
};

/// A tensor that backward needs has changed since forward saved it.
class StaleTensorError : public Error {
 public:
  using Error::Error;
};

/// A pipeline schedule, or a request for one, that cannot work.
class ScheduleError : public Error {
 public:
  using Error::Error;
};

/// A bug in Tilewright itself. It is not an `Error`, so handlers for bad input do not hide it.
class InternalError : public std::logic_error {
 public:
  explicit InternalError(const std::string& message)
      : std::logic_error("this is a bug in Tilewright, please report it: " + message) {}
};

}  // namespace tilewright
