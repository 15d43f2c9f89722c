// The driver's double: its controls, errors, cards and contexts.

#include <cstdio>

#include "state.h"

namespace emulation {
namespace {

thread_local std::vector<Context> context_stack;

void require_card(int card) {
  require(card >= 0 && card < state().settings["cards"], "no such card", kInvalidDevice);
}

}  // namespace

State& state() {
  static State& only = *new State;
  return only;
}

void complain(const std::string& text) {
  if (state().complaint.empty()) state().complaint = text;
}

Status serve(const std::function<void()>& body, const char* symbol) {
  const std::lock_guard lock(state().mutex);
  ++state().counts[symbol];
  if (const long planted = state().settings[symbol]) return static_cast<Status>(planted);
  try {
    require(state().initialised || symbol == std::string("cuInit"), "before cuInit",
            kNotInitialised);
    body();
    return kSuccess;
  } catch (const Misuse& misuse) {
    if (!misuse.reason.empty()) complain(symbol + (": " + misuse.reason));
    return misuse.status;
  }
}

Context current_context() {
  require(!context_stack.empty(), "the thread has no context", kInvalidContext);
  return context_stack.back();
}

DOUBLE_API long double_set(const char* name, long value) {
  const std::lock_guard lock(state().mutex);
  return std::exchange(state().settings[name], value);
}

DOUBLE_API long double_count(const char* name) {
  const std::lock_guard lock(state().mutex);
  return name == std::string("tasks") ? Task::waiting : state().counts[name];
}

DOUBLE_API const char* double_complaint() {
  const std::lock_guard lock(state().mutex);
  thread_local std::string taken;
  taken = std::exchange(state().complaint, {});
  return taken.c_str();
}

DOUBLE_API Status cuGetErrorName(Status, const char** name) {
  *name = "CUDA_ERROR_OF_THE_DOUBLE";
  return kSuccess;
}

DOUBLE_API Status cuGetErrorString(Status status, const char** text) {
  const std::lock_guard lock(state().mutex);
  thread_local std::string shown;
  shown = state().complaint.empty() ? "status " + std::to_string(status) : state().complaint;
  *text = shown.c_str();
  return kSuccess;
}

DOUBLE_API Status cuInit(unsigned flags) {
  return serve([&] {
    require(flags == 0, "flags must be 0");
    state().initialised = true;
  });
}

// The real NVRTC asks any driver that it finds for its cache.
DOUBLE_API Status cuGetExportTable(const void** table, const void*) {
  *table = nullptr;
  return kNotFound;
}

DOUBLE_API Status cuDriverGetVersion(int* version) {
  const std::lock_guard lock(state().mutex);
  *version = static_cast<int>(state().settings["version"]);
  return kSuccess;
}

DOUBLE_API Status cuDeviceGetCount(int* count) {
  return serve([&] { *count = static_cast<int>(state().settings["cards"]); });
}

DOUBLE_API Status cuDeviceGet(int* card, int index) {
  return serve([&] { require_card(*card = index); });
}

DOUBLE_API Status cuDeviceGetName(char* name, int length, int card) {
  return serve([&] {
    require_card(card);
    std::snprintf(name, length, "Emulated GPU");
  });
}

DOUBLE_API Status cuDeviceGetAttribute(int* value, int attribute, int card) {
  return serve([&] {
    require_card(card);
    auto& settings = state().settings;
    const std::map<int, long> known = {{kMultiprocessors, settings["multiprocessors"]},
                                       {kCapabilityMajor, settings["architecture"] / 10},
                                       {kCapabilityMinor, settings["architecture"] % 10},
                                       {kSharedOptIn, settings["shared_bytes"]}};
    require(known.contains(attribute), "the double does not know this attribute");
    *value = static_cast<int>(known.at(attribute));
  });
}

DOUBLE_API Status cuDevicePrimaryCtxRetain(Context* context, int card) {
  return serve([&] {
    require_card(card);
    *context = &state().contexts.try_emplace(card, CUctx_st{card}).first->second;
  });
}

DOUBLE_API Status cuCtxGetCurrent(Context* context) {
  return serve([&] { *context = context_stack.empty() ? nullptr : context_stack.back(); });
}

DOUBLE_API Status cuCtxPushCurrent_v2(Context context) {
  return serve([&] {
    require(context, "the context is null", kInvalidContext);
    context_stack.push_back(context);
  });
}

DOUBLE_API Status cuCtxPopCurrent_v2(Context* context) {
  return serve([&] {
    *context = current_context();
    context_stack.pop_back();
  });
}

}  // namespace emulation
