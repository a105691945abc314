/* A work-stealing pool.

   Each thread starts on its own contiguous share of a phase, so that it finds in its cache what it
   wrote in the step before. When that is done it takes from the far end of the others' shares. A
   phase ends when its tasks are done, so a worker that the system has paused delays nothing that
   it has not started. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core.h"

/* Long enough to bridge steps and back-to-back runs, and short enough that an idle pool is idle. */
#define SPIN_SECONDS 5e-4
/* How often a waiting thread offers its core, in case there are more threads than cores. */
#define SPINS_PER_YIELD 256
/* A claim takes this fraction of what is left: few claims, and small ones at the end. */
#define CLAIM_FRACTION 8
/* The most tasks that are handed out at once, so that both ends of a share fit in one atomic word. */
#define MAX_ROUND ((int64_t)1 << 30)
/* Against false sharing. Apple's lines are this long, and x86 fetches its own in pairs. */
#define CACHE_LINE 128

typedef struct {
  _Alignas(CACHE_LINE) _Atomic uint64_t share; /* unclaimed tasks: the first, and the end in the high half */
  tilery_pool *pool;
  pthread_t thread;
} worker;

struct tilery_pool {
  /* The job. A worker reads it only while it holds a claim, and it changes only when none does. */
  tilery_kernel kernel;
  const int64_t *args;
  int64_t phase, base;
  _Alignas(CACHE_LINE) _Atomic int64_t unfinished;
  _Alignas(CACHE_LINE) _Atomic uint64_t round;
  _Atomic int sleepers;
  _Atomic bool stopping;
  pthread_mutex_t mutex;
  pthread_cond_t wake;
  int threads, started;
  pid_t process; /* the one that has the workers: a forked child has none */
  worker workers[];
};

/* One turn of a spin loop. */
static void relax(unsigned *spins) {
  if (++*spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
  __asm__ volatile("pause");
#else
  __asm__ volatile("yield");
#endif
}

/* Takes tasks from the front of the thread's own share, or steals them from the back of another's. */
static bool claim(worker *from, bool own, int64_t *first, int64_t *last) {
  uint64_t share = atomic_load(&from->share);
  for (;;) {
    uint64_t begin = (uint32_t)share, end = share >> 32;
    if (begin >= end) return false;
    uint64_t count = (end - begin + CLAIM_FRACTION - 1) / CLAIM_FRACTION;
    if (atomic_compare_exchange_weak(&from->share, &share, own ? share + count : share - (count << 32))) {
      *first = (int64_t)(own ? begin : end - count);
      *last = *first + (int64_t)count;
      return true;
    }
  }
}

static void work(tilery_pool *pool, int id) {
  int64_t first, last, done = 0;
  for (int i = 0; i < pool->threads; i++) {
    while (claim(&pool->workers[(id + i) % pool->threads], i == 0, &first, &last)) {
      pool->kernel(pool->args, pool->phase, pool->base + first, pool->base + last, id, NULL);
      done += last - first;
    }
  }
  if (done) atomic_fetch_sub(&pool->unfinished, done);
}

/* Spins and then sleeps, until a round of tasks after `seen` is announced. */
static void await_round(tilery_pool *pool, uint64_t seen) {
  double deadline = tilery_now() + SPIN_SECONDS;
  for (unsigned spins = 1; spins % SPINS_PER_YIELD != 0 || tilery_now() < deadline; relax(&spins))
    if (atomic_load(&pool->round) != seen) return;
  pthread_mutex_lock(&pool->mutex);
  atomic_fetch_add(&pool->sleepers, 1);
  while (atomic_load(&pool->round) == seen) pthread_cond_wait(&pool->wake, &pool->mutex);
  atomic_fetch_sub(&pool->sleepers, 1);
  pthread_mutex_unlock(&pool->mutex);
}

static void announce_round(tilery_pool *pool) {
  atomic_fetch_add(&pool->round, 1);
  if (atomic_load(&pool->sleepers)) {
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
  }
}

static void *serve(void *self) {
  tilery_pool *pool = ((worker *)self)->pool;
  tilery_flush_denormals();
  for (;;) {
    uint64_t seen = atomic_load(&pool->round);
    if (atomic_load(&pool->stopping)) return NULL;
    work(pool, (int)((worker *)self - pool->workers));
    await_round(pool, seen);
  }
}

/* If the system refuses a thread, the others take its share. */
void tilery_pool_start(tilery_pool *pool) {
  if (pool->process == getpid()) return;
  pool->process = getpid();
  /* A fork may have come in the middle of another thread's phase. */
  for (int i = 0; i < pool->threads; i++) atomic_store(&pool->workers[i].share, 0);
  atomic_store(&pool->sleepers, 0);
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->wake, NULL);
  sigset_t all, before; /* signals are for the program's own threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pool->started = 1; pool->started < pool->threads; pool->started++) {
    worker *next = &pool->workers[pool->started];
    if (pthread_create(&next->thread, NULL, serve, next)) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

tilery_pool *tilery_pool_create(int threads) {
  size_t bytes = sizeof(tilery_pool) + (size_t)threads * sizeof(worker);
  tilery_pool *pool = aligned_alloc(_Alignof(tilery_pool), bytes);
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->threads = threads;
  for (int i = 0; i < threads; i++) pool->workers[i].pool = pool;
  return pool;
}

void tilery_pool_destroy(tilery_pool *pool) {
  if (pool->process == getpid()) {
    atomic_store(&pool->stopping, true);
    announce_round(pool);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
  }
  free(pool);
}

void tilery_pool_run(tilery_pool *pool, tilery_kernel kernel, const int64_t *args, int64_t phase,
                     int64_t tasks) {
  if (pool->threads == 1 || tasks <= 1) {
    if (tasks > 0) kernel(args, phase, 0, tasks, 0, NULL);
    return;
  }
  tilery_pool_start(pool);
  for (int64_t base = 0; base < tasks; base += MAX_ROUND) {
    uint64_t count = (uint64_t)(tasks - base < MAX_ROUND ? tasks - base : MAX_ROUND);
    uint64_t threads = (uint64_t)pool->threads;
    pool->kernel = kernel, pool->args = args, pool->phase = phase, pool->base = base;
    atomic_store(&pool->unfinished, (int64_t)count);
    for (uint64_t i = 0; i < threads; i++)
      atomic_store(&pool->workers[i].share, (count * i / threads) | (count * (i + 1) / threads) << 32);
    announce_round(pool);
    work(pool, 0);
    for (unsigned spins = 0; atomic_load(&pool->unfinished);) relax(&spins);
  }
}
