// Streams and events. Work runs as late as it may: when it is waited for, or when `lag` more is queued behind it.
#include <chrono>

#include "state.h"

// The handles up to 2 are CUDA's names for the default stream.
cudaStream_t resolve(cudaStream_t stream) { return (uintptr_t)stream <= 2 ? g.streams[current_device] : stream; }

static size_t end_of(cudaStream_t stream) { return stream->done + stream->queue.size(); }

// Runs a stream's work up to `mark`, and whatever that waits for. False if slow work is in the way.
static bool advance(cudaStream_t stream, size_t mark, bool host_waits) {
  for (; stream->done < mark; stream->queue.pop_front(), stream->done++) {
    const Work& next = stream->queue.front();
    if (next.slow && !host_waits) return false;
    if (next.after.stream && !advance(next.after.stream, next.after.mark, host_waits)) return false;
    if (next.run) next.run();
  }
  return true;
}

void enqueue(cudaStream_t stream, Work work) {
  stream = resolve(stream);
  if (g.idle || rehearsing || stream->capture) return;
  stream->queue.push_back(std::move(work));
  if (stream->queue.size() > g.lag) advance(stream, end_of(stream) - g.lag, false);
}

static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static Error invalidate(Capture& capture, Error error, const std::string& cause) {
  capture.invalid = true;
  return complain(error, cause + " broke a capture");
}

// The rules are those of cudaThreadExchangeStreamCaptureMode's documentation.
Error refuse_if_unsafe(const char* call) {
  for (cudaStream_t stream : g.streams) {
    if (!stream->capture || thread_mode == cudaStreamCaptureModeRelaxed) continue;
    const cudaStreamCaptureMode mode = stream->capture->mode;
    const bool both_global = mode == cudaStreamCaptureModeGlobal && thread_mode == mode;
    if (stream->capture->thread == std::this_thread::get_id() ? mode != cudaStreamCaptureModeRelaxed : both_global)
      return invalidate(*stream->capture, cudaErrorStreamCaptureUnsupported, call);
  }
  return OK;
}

// In any mode, and from any thread, the host can ask nothing of what is being captured.
static Error refuse_if_captured(cudaStream_t stream) {
  return stream->capture ? invalidate(*stream->capture, cudaErrorStreamCaptureUnsupported, "a wait by the host") : OK;
}

static Error refuse_if_captured(cudaEvent_t event) {
  return event->capture ? invalidate(*event->capture, cudaErrorCapturedEvent, "asking after a captured event") : OK;
}

Error finish(cudaStream_t stream) {
  stream = resolve(stream);
  if (Error error = refuse_if_captured(stream)) return error;
  advance(stream, end_of(stream), true);
  return g.sticky ? fail(g.sticky) : OK;
}

void finish_device(int device) {
  for (cudaStream_t stream : g.streams)
    if (stream->device == device) advance(stream, end_of(stream), true);
}

static Error record(cudaEvent_t event, cudaStream_t stream) {
  const std::chrono::duration<double, std::milli> now = std::chrono::steady_clock::now().time_since_epoch();
  stream = resolve(stream);
  *event = {stream, end_of(stream), now.count(), stream->capture};
  return OK;
}

static cudaStreamCaptureStatus capture_status(cudaStream_t stream) {
  const auto& capture = resolve(stream)->capture;
  if (!capture) return cudaStreamCaptureStatusNone;
  return capture->invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

extern "C" {

Error cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) {
  ENTER;
  g.streams.push_back(*out = new CUstream_st{current_device});
  return OK;
}

Error cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  ENTER;
  *least = 0;
  *greatest = -5;
  return OK;
}

Error cudaStreamSynchronize(cudaStream_t stream) {
  ENTER_UNSAFE;
  return finish(stream);
}

Error cudaStreamQuery(cudaStream_t stream) {
  ENTER_UNSAFE;
  if (Error error = refuse_if_captured(resolve(stream))) return error;
  return resolve(stream)->queue.empty() ? OK : cudaErrorNotReady;
}

// A stream that waits for a captured event joins its capture.
Error cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  ENTER;
  stream = resolve(stream);
  if (stream->capture && event->stream && event->capture != stream->capture && flags != cudaEventWaitExternal)
    return invalidate(*stream->capture, cudaErrorStreamCaptureIsolation, "waiting for an outside event");
  if (event->capture && !stream->capture) {
    if (event->capture->ended) return complain(cudaErrorInvalidValue, "a stream waits for an event of a past capture");
    if (stream == g.streams[stream->device])
      return invalidate(*event->capture, cudaErrorStreamCaptureImplicit, "a wait by the default stream");
    stream->capture = event->capture;
  }
  enqueue(stream, {nullptr, *event, false});
  return OK;
}

Error cudaDeviceSynchronize() {
  ENTER;
  for (cudaStream_t stream : g.streams)
    if (Error error = stream->device == current_device ? finish(stream) : OK) return error;
  return OK;
}

// ---- Events ----

Error cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) {
  ENTER;
  *out = new CUevent_st{};
  return OK;
}

Error cudaEventDestroy(cudaEvent_t event) {
  ENTER;
  delete event;
  return OK;
}

Error cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ENTER;
  return record(event, stream);
}

Error cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  ENTER;
  return record(event, stream);
}

Error cudaEventQuery(cudaEvent_t event) {
  ENTER_UNSAFE;
  if (Error error = refuse_if_captured(event)) return error;
  return !event->stream || event->stream->done >= event->mark ? OK : cudaErrorNotReady;
}

Error cudaEventSynchronize(cudaEvent_t event) {
  ENTER_UNSAFE;
  if (Error error = refuse_if_captured(event)) return error;
  if (event->stream) advance(event->stream, event->mark, true);
  return OK;
}

// The host's time between the two records.
Error cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  ENTER;
  *milliseconds = to->milliseconds - from->milliseconds;
  return OK;
}

// ---- Graphs. A capturing stream drops its work, and a graph is empty: mockcuda/graphs.py replays torch's part. ----

Error cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  ENTER;
  resolve(stream)->capture = std::make_shared<Capture>(Capture{mode, std::this_thread::get_id()});
  return OK;
}

Error cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
  ENTER;
  const std::shared_ptr<Capture> capture = resolve(stream)->capture;
  if (!capture) return fail(cudaErrorIllegalState);
  capture->ended = true;
  for (cudaStream_t each : g.streams)
    if (each->capture == capture) each->capture = nullptr;
  *out = capture->invalid ? nullptr : (cudaGraph_t)stream;
  return capture->invalid ? fail(cudaErrorStreamCaptureInvalidated) : OK;
}

Error cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* out) {
  ENTER;
  *out = capture_status(stream);
  return OK;
}

Error cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* out, unsigned long long* id,
                               cudaGraph_t* graph, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                               const cudaGraphEdgeData**,
#endif
                               size_t*) {
  ENTER;
  *out = capture_status(stream);
  if (id) *id = g.calls["cudaStreamBeginCapture"].count;
  if (graph) *graph = (cudaGraph_t)stream;
  return OK;
}

Error cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return OK;
}

Error cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
  *out = (cudaGraphExec_t)graph;
  return OK;
}

Error cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  ENTER;
  return OK;
}

Error cudaGraphDestroy(cudaGraph_t) { return OK; }
Error cudaGraphExecDestroy(cudaGraphExec_t) { return OK; }

Error cuThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return OK;
}

Error cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return cuThreadExchangeStreamCaptureMode(mode);
}

}  // extern "C"
