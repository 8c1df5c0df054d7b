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
  if (g.idle || rehearsing || stream->capturing) return;
  stream->queue.push_back(std::move(work));
  if (stream->queue.size() > g.lag) advance(stream, end_of(stream) - g.lag, false);
}

Error finish(cudaStream_t stream) {
  stream = resolve(stream);
  if (stream->capturing) return fail(cudaErrorStreamCaptureUnsupported);
  advance(stream, end_of(stream), true);
  return g.sticky ? fail(g.sticky) : OK;
}

Error finish_device(int device) {
  for (cudaStream_t stream : g.streams)
    if (Error error = stream->device == device ? finish(stream) : OK) return error;
  return OK;
}

static Error record(cudaEvent_t event, cudaStream_t stream) {
  const std::chrono::duration<double, std::milli> now = std::chrono::steady_clock::now().time_since_epoch();
  *event = {resolve(stream), end_of(resolve(stream)), now.count()};
  return OK;
}

static cudaStreamCaptureStatus capture_status(cudaStream_t stream) {
  return resolve(stream)->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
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
  ENTER;
  return finish(stream);
}

Error cudaStreamQuery(cudaStream_t stream) {
  ENTER;
  return resolve(stream)->queue.empty() ? OK : cudaErrorNotReady;
}

Error cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  ENTER;
  enqueue(stream, {nullptr, *event, false});
  return OK;
}

Error cudaDeviceSynchronize() {
  ENTER;
  return finish_device(current_device);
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
  ENTER;
  return !event->stream || event->stream->done >= event->mark ? OK : cudaErrorNotReady;
}

Error cudaEventSynchronize(cudaEvent_t event) {
  ENTER;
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

Error cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  ENTER;
  resolve(stream)->capturing = true;
  return OK;
}

Error cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
  ENTER;
  resolve(stream)->capturing = false;
  *out = (cudaGraph_t)stream;
  return OK;
}

Error cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* out) {
  ENTER;
  *out = capture_status(stream);
  return OK;
}

Error cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* out, unsigned long long* id,
                               cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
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
Error cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return OK; }

}  // extern "C"
