// The driver's double: streams, events and graphs.

#include <algorithm>

#include "state.h"

struct CUevent_st {
  CUctx_st* context;
  bool timed;
  emulation::Task::Pointer task = nullptr;
  int queries = 0;
};

namespace emulation {
namespace {

thread_local int capture_mode = 0;
std::set<Event> events;

CUstream_st& new_stream(bool blocking) {
  return *state().streams.emplace_back(new CUstream_st{current_context(), blocking});
}

CUstream_st& default_stream() {
  static auto& known = *new std::map<Context, Stream>;
  Stream& stream = known[current_context()];
  if (!stream) stream = &new_stream(true);
  return *stream;
}

CUevent_st& event_of(Event handle) {
  require(events.contains(handle), "no such event", kInvalidHandle);
  return *handle;
}

void require_not_capturing(const CUstream_st& stream) {
  require(!stream.capture, "not allowed on a stream that is capturing", kCaptureUnsupported);
}

void wait_for(const Task::Pointer& task) {
  Task::finish(task);
  require(!std::exchange(state().faulted, false), "", kLaunchFailed);
}

void stall_for(const Task::Pointer& task) {
  state().counts["stalls"] += task && !task->done();
  wait_for(task);
}

}  // namespace

CUstream_st& stream_of(Stream handle) {
  if (reinterpret_cast<uintptr_t>(handle) <= 1) return default_stream();  // null, or "legacy"
  const bool known = std::any_of(state().streams.begin(), state().streams.end(),
                                 [&](const auto& stream) { return stream.get() == handle; });
  require(known && !handle->destroyed, "no such stream", kInvalidHandle);
  require(handle->context == current_context(), "the stream is another context's", kInvalidHandle);
  return *handle;
}

void enqueue(Stream handle, Work work, Task::Pointer after) {
  CUstream_st& stream = stream_of(handle);
  if (stream.capture) return stream.capture->nodes.push_back(std::move(work));
  const CUstream_st& usual = default_stream();
  std::vector<Task::Pointer> earlier = {std::move(after), stream.last};
  for (const auto& other : state().streams) {
    if (other->context != stream.context || !other->blocking || !stream.blocking) continue;
    if (&stream != &usual && other.get() != &usual) continue;
    require(!other->capture, "the default stream would join a capture", kCaptureImplicit);
    earlier.push_back(other->last);
  }
  stream.last = std::make_shared<Task>(std::move(work), std::move(earlier));
}

void require_no_capture() {
  for (const auto& stream : state().streams) {
    require(!stream->capture || capture_mode == kCaptureRelaxed,
            "not allowed while any stream is capturing", kCaptureUnsupported);
  }
}

// Streams that nothing orders finish newest first, the opposite of what a careless caller expects.
void finish_context() {
  for (size_t i = state().streams.size(); i-- > 0;) {
    const CUstream_st& stream = *state().streams[i];
    if (stream.context != current_context()) continue;
    require_not_capturing(stream);
    state().counts["stalls"] += stream.last && !stream.last->done();
    Task::finish(stream.last);
  }
}

DOUBLE_API Status cuCtxSynchronize() {
  return serve([&] {
    current_context();
    finish_context();
    wait_for(nullptr);
  });
}

DOUBLE_API Status cuStreamCreate(Stream* stream, unsigned flags) {
  return serve([&] {
    require(flags <= kStreamNonBlocking, "unknown flags");
    default_stream();
    *stream = &new_stream(flags != kStreamNonBlocking);
    ++state().counts["streams"];
  });
}

DOUBLE_API Status cuStreamDestroy_v2(Stream stream) {
  return serve([&] {
    require(&stream_of(stream) != &default_stream(), "the default stream", kInvalidHandle);
    stream->destroyed = true;
    --state().counts["streams"];
  });
}

DOUBLE_API Status cuStreamSynchronize(Stream stream) {
  return serve([&] {
    require_not_capturing(stream_of(stream));
    enqueue(stream, {});
    stall_for(stream_of(stream).last);
  });
}

DOUBLE_API Status cuLaunchHostFunc(Stream stream, void (*function)(void*), void* data) {
  return serve([&] { enqueue(stream, [=] { function(data); }); });
}

DOUBLE_API Status cuEventCreate(Event* event, unsigned flags) {
  return serve([&] {
    require(flags <= (kEventBlockingSync | kEventWithoutTiming), "unknown flags");
    *event = new CUevent_st{current_context(), !(flags & kEventWithoutTiming)};
    events.insert(*event);
    ++state().counts["events"];
  });
}

DOUBLE_API Status cuEventDestroy_v2(Event event) {
  return serve([&] {
    event_of(event);
    events.erase(event);
    delete event;
    --state().counts["events"];
  });
}

DOUBLE_API Status cuEventRecord(Event event, Stream stream) {
  return serve([&] {
    require(event_of(event).context == stream_of(stream).context, "the event is another context's",
            kInvalidHandle);
    require_not_capturing(stream_of(stream));  // the double captures one stream alone
    enqueue(stream, {});
    event->task = stream_of(stream).last;
    event->queries = 0;
  });
}

DOUBLE_API Status cuStreamWaitEvent(Stream stream, Event event, unsigned flags) {
  return serve([&] {
    require(flags == 0, "flags must be 0");
    require_not_capturing(stream_of(stream));
    enqueue(stream, {}, event_of(event).task);
  });
}

// Asking often enough counts as waiting, so that a loop that polls comes to an end.
DOUBLE_API Status cuEventQuery(Event event) {
  constexpr int kPatience = 100;
  return serve([&] {
    require_no_capture();
    if (++event_of(event).queries > kPatience) wait_for(event->task);
    require(!event->task || event->task->done(), "", kNotReady);
  });
}

DOUBLE_API Status cuEventSynchronize(Event event) {
  return serve([&] {
    require_no_capture();
    stall_for(event_of(event).task);
  });
}

// Each task takes a millisecond.
DOUBLE_API Status cuEventElapsedTime(float* milliseconds, Event start, Event end) {
  return serve([&] {
    for (Event event : {start, end}) {
      require(event_of(event).timed && event->task, "untimed, or never recorded", kInvalidHandle);
      require(event->task->done(), "", kNotReady);
    }
    *milliseconds = static_cast<float>(end->task->finished_at() - start->task->finished_at());
  });
}

DOUBLE_API Status cuThreadExchangeStreamCaptureMode(int* mode) {
  return serve([&] {
    require(*mode >= 0 && *mode <= kCaptureRelaxed, "no such mode");
    std::swap(*mode, capture_mode);
  });
}

DOUBLE_API Status cuStreamIsCapturing(Stream stream, int* status) {
  return serve([&] { *status = stream_of(stream).capture != nullptr; });
}

DOUBLE_API Status cuStreamBeginCapture_v2(Stream stream, int) {
  return serve([&] {
    require(&stream_of(stream) != &default_stream(), "the default stream", kCaptureUnsupported);
    stream->capture = new CUgraph_st;
  });
}

DOUBLE_API Status cuStreamEndCapture(Stream stream, CUgraph_st** graph) {
  return serve([&] { *graph = std::exchange(stream_of(stream).capture, nullptr); });
}

// A graph is its own instantiation.
DOUBLE_API Status cuGraphLaunch(CUgraph_st* graph, Stream stream) {
  return serve([&] {
    for (const Work& node : graph->nodes) enqueue(stream, node);
  });
}

}  // namespace emulation
