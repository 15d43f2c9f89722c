#pragma once

// What tests may ask of the driver's double, beyond the driver's own functions. A program that has
// the double loaded gets it from dlopen("libcuda.so.1"), so the product needs no hook.

#define DOUBLE_API extern "C" __attribute__((visibility("default")))

/// Changes a setting, and returns what it was. The settings are "version", "cards", "architecture",
/// "multiprocessors", "shared_bytes" and "seed". With the symbol of a driver function as the name,
/// that function fails with the status `value` until it is set to 0 again.
DOUBLE_API long double_set(const char* name, long value);

/// How often a driver function was called; or how many "streams", "events", "host bytes" and
/// "device bytes" there are now; how many "tasks" have yet to run; or how many "stalls" there have
/// been, in which the host waited for work that had not run.
DOUBLE_API long double_count(const char* name);

/// The first misuse of the driver, or fault in a kernel, since the last call. Empty if none.
DOUBLE_API const char* double_complaint();

/// Unmaps device memory. Like cuMemUnmap, and unlike cuMemFree, it waits for nothing, so it is a
/// misuse if a copy to or from that memory has yet to run.
DOUBLE_API void double_unmap(const void* data, unsigned long bytes);

/// Lets emulated kernels address a tensor's bytes. Null forgets all such ranges.
DOUBLE_API void double_declare(const char* begin, const char* end);
