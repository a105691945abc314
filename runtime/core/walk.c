/* Walks a table of steps, and keeps the caller's floating-point state. */
#include <stdbool.h>
#include <string.h>
#include <time.h>

#include "core.h"

#if defined(__x86_64__)
static const uint64_t FLUSH_BITS = 0x9fc0; /* MXCSR: FTZ, DAZ, and every exception masked */
static const uint64_t ROUNDING_BITS = 0x6000;

static uint64_t read_state(void) {
  uint32_t state;
  __asm__ volatile("stmxcsr %0" : "=m"(state));
  return state;
}

void tilery_restore_denormals(uint64_t state) {
  uint32_t narrow = (uint32_t)state;
  __asm__ volatile("ldmxcsr %0" : : "m"(narrow) : "memory");
}
#elif defined(__aarch64__)
static const uint64_t FLUSH_BITS = 1 << 24; /* FPCR.FZ */
static const uint64_t ROUNDING_BITS = 3 << 22;

static uint64_t read_state(void) {
  uint64_t state;
  __asm__ volatile("mrs %0, fpcr" : "=r"(state));
  return state;
}

void tilery_restore_denormals(uint64_t state) {
  __asm__ volatile("msr fpcr, %0" : : "r"(state) : "memory");
}
#else
#error "The core supports x86-64 and aarch64."
#endif

uint64_t tilery_flush_denormals(void) {
  uint64_t state = read_state();
  tilery_restore_denormals((state | FLUSH_BITS) & ~ROUNDING_BITS);
  return state;
}

double tilery_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static const double SECONDS_BETWEEN_PAUSES = 0.05;

/* Runs a step's phases, unless its guards skip it. Returns whether it takes its jump. */
static bool run_step(tilery_pool *pool, const tilery_table *table, const tilery_step *step) {
  int64_t args[step->arguments];
  for (int64_t i = 0; i < step->arguments; i++) {
    tilery_argument argument = table->arguments[step->first_argument + i];
    if (argument.base >= 0)
      args[i] = table->bases[argument.base] + argument.offset;
    else
      memcpy(&args[i], (const char *)table->bases[-argument.base] + argument.offset, sizeof *args);
  }
  const int64_t *flags = args + step->arguments - step->only_if - step->unless;
  for (int64_t i = 0; i < step->only_if + step->unless; i++)
    if ((flags[i] != 0) != (i < step->only_if)) return false;
  for (int64_t phase = 0;; phase++) {
    int64_t tasks = -1;
    step->kernel(args, phase, -1, -1, 0, &tasks);
    if (tasks < 0) return tasks == TILERY_JUMP;
    tilery_pool_run(pool, step->kernel, args, phase, tasks);
  }
}

int64_t tilery_walk(tilery_pool *pool, const tilery_table *table, int64_t first, int64_t last,
                    double *seconds) {
  uint64_t state = tilery_flush_denormals();
  double pause = 0;
  int64_t next = first;
  while (next >= first && next < last) {
    int64_t i = next++;
    double start = seconds ? tilery_now() : 0;
    if (run_step(pool, table, &table->steps[i])) next = table->steps[i].jump < 0 ? -1 - i : table->steps[i].jump;
    if (seconds) seconds[i] += tilery_now() - start;
    if (next <= i && table->pauses) { /* a backward jump */
      if (!pause) pause = tilery_now() + SECONDS_BETWEEN_PAUSES;
      if (tilery_now() > pause) break;
    }
  }
  tilery_restore_denormals(state);
  return next;
}
