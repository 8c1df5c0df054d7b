/* Sharing work among torch's own OpenMP threads. */
#define _GNU_SOURCE
#include "host.h"

#ifdef __linux__
#include <dlfcn.h>
#include <pthread.h>

enum {
  BYTES_PER_THREAD = 128 << 10, /* With less to do, waking a thread costs more than it saves. */
  BYTES_PER_SLICE = 256 << 10,  /* Slices let the other threads take over from one that starts late. */
  MOST_SLICES_PER_THREAD = 16,
};

/* torch has loaded an OpenMP runtime and keeps its threads warm. A pool of our own would compete with them,
 * and a second runtime can abort the process, so we borrow torch's and link to none. */
static void (*parallel)(void (*)(void*), void*, unsigned, unsigned);

typedef struct {
  Work* work;
  const void* context;
  i64 slices, next;
} Team;

static void take_slices(void* shared) {
  Team* team = shared;
  for (i64 slice; (slice = __atomic_fetch_add(&team->next, 1, __ATOMIC_RELAXED)) < team->slices;)
    team->work(team->context, slice, team->slices);
}

/* The pool's threads do not survive a fork, and waiting for them would hang. */
static void forget_threads(void) { parallel = NULL; }

void find_threads(void) {
  if (pthread_atfork(NULL, NULL, forget_threads) == 0) *(void**)&parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
}

int run_in_slices(Work* work, const void* context, i64 bytes, int threads) {
  const int useful = parallel ? (int)clamp(bytes / BYTES_PER_THREAD, 1, threads) : 1;
  if (useful == 1) {
    work(context, 0, 1);
    return 1;
  }
  /* Always the full team: libgomp ends the threads that a smaller one leaves out, and starts them anew. */
  Team team = {work, context, useful * clamp(bytes / useful / BYTES_PER_SLICE, 1, MOST_SLICES_PER_THREAD), 0};
  parallel(take_slices, &team, (unsigned)threads, 0);
  return threads;
}
#else
void find_threads(void) {}

int run_in_slices(Work* work, const void* context, i64 bytes, int threads) {
  (void)bytes, (void)threads;
  work(context, 0, 1);
  return 1;
}
#endif
