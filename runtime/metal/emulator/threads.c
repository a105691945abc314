/* Runs one dispatch of a Metal kernel on the CPU, with a fiber for each thread of a group.

   The kernel is compiled to report each load and store, and any that leaves one of its own arrays. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define LANES 32
#define MAX_THREADS 1024

typedef void (*kernel_entry)(const uint64_t *buffers, const void *scalars, uint32_t group, uint32_t thread);

typedef struct {
  uint64_t start, end, writable;
} extent;

/* One launch, which is `_Launch` in emulation.py. The fields after `traces` are its results. */
typedef struct {
  kernel_entry entry;
  const uint64_t *buffers;
  const void *scalars;
  const extent *extents;
  char *stacks;
  uint64_t extent_count, stack_bytes, groups, threads, reversed, traces;
  uint64_t bytes_read, bytes_written, matrix_products, lines_fetched, bytes_used;
  char fault[256];
} dispatch;

typedef enum { RUNNING, AT_SHUFFLE, AT_BARRIER, FINISHED } state;

typedef struct {
  void *stack_pointer;
  state state;
  int line;
  uint32_t offered[2], shuffles;
  uint64_t matrix_trace;
} fiber;

static dispatch *job;
static fiber fibers[MAX_THREADS];
static uint32_t group, current;
static void *scheduler;
static uint64_t stacks_start, stacks_bytes, own_start = UINT64_MAX, own_end;

/* Saves the registers that a call preserves, and goes on where the other stack left off. */
#if defined(__x86_64__)
enum { SAVED_WORDS = 8, RESUME_WORD = 6 };
__attribute__((naked, noinline)) static void switch_stacks(void **from, void *to) {
  __asm__("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
          "mov %rsp, (%rdi); mov %rsi, %rsp\n"
          "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}
#else
enum { SAVED_WORDS = 20, RESUME_WORD = 11 };
#define PAIRS(op)                                                                                      \
  op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n" op " x25, x26, [sp, 48]\n" \
  op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n" op " d8, d9, [sp, 96]\n"                          \
  op " d10, d11, [sp, 112]\n" op " d12, d13, [sp, 128]\n" op " d14, d15, [sp, 144]\n"
__attribute__((naked, noinline)) static void switch_stacks(void **from, void *to) {
  __asm__("sub sp, sp, 160\n" PAIRS("stp") "mov x2, sp\nstr x2, [x0]\nmov sp, x1\n" PAIRS("ldp") "add sp, sp, 160\nret");
}
#endif

/* Called through a pointer, so that the compiler assumes nothing about what it changes. */
static void (*volatile const switch_to)(void **, void *) = switch_stacks;

/* Yields from the current fiber to the scheduler. */
static void stop(state state, int line) {
  fibers[current].state = state, fibers[current].line = line;
  switch_to(&fibers[current].stack_pointer, scheduler);
}

static void report(const char *format, ...) {
  va_list values;
  va_start(values, format);
  int length = vsnprintf(job->fault, 200, format, values);
  va_end(values);
  snprintf(job->fault + length, 56, " (thread %u of group %u)", current, group);
}

#define FAIL(...) (report(__VA_ARGS__), stop(FINISHED, 0))

void emulator_barrier(int line) { stop(AT_BARRIER, line); }

/* Exchanges a value with another lane. It uses two slots in turn,
   since a lane may offer its next value before its partner has taken this one. */
uint32_t emulator_shuffle(uint32_t bits, uint32_t mask, int line) {
  if (mask >= LANES || (current ^ mask) >= job->threads) FAIL("a shuffle at line %d leaves its SIMD group", line);
  uint32_t slot = fibers[current].shuffles++ % 2;
  fibers[current].offered[slot] = bits;
  stop(AT_SHUFFLE, line);
  return fibers[current ^ mask].offered[slot];
}

/* Whether this lane does a matrix operation for its SIMD group. Every lane hashes its operands into
   `matrix_trace`, so that divergence shows. */
bool emulator_leads(uint64_t operands, int line) {
  if (line < 0) FAIL("a matrix has an origin or is transposed, which is not emulated");
  fibers[current].matrix_trace = fibers[current].matrix_trace * 1000003 + operands * 31 + (uint64_t)line;
  return current % LANES == 0;
}

void emulator_multiply(float *d, const float *a, const float *b, const float *c) {
  typedef float row __attribute__((ext_vector_type(8), aligned(4)));
  row sums[8];
  for (int i = 0; i < 8; i++) {
    sums[i] = ((const row *)c)[i];
    for (int k = 0; k < 8; k++) sums[i] += a[8 * i + k] * ((const row *)b)[k];
  }
  memcpy(d, sums, sizeof sums);
  job->matrix_products++;
}

/* Whether an address is in this library's static data, where threadgroup arrays are. */
static bool is_own(uint64_t address) {
  Dl_info theirs, ours;
  if (!dladdr((void *)address, &theirs) || !dladdr(fibers, &ours) || theirs.dli_fbase != ours.dli_fbase) return false;
  own_start = address < own_start ? address : own_start, own_end = address > own_end ? address : own_end;
  return true;
}

/* Coalescing. The lanes of a SIMD group run one after another here, and together on a GPU, where their n-th
   loads at one place in the code are one request. It fetches each 64-byte line that any of them touches. */
enum { LINE_BYTES = 64, TABLE_SLOTS = 1 << 16, TRACED_TURNS = 64 };

typedef struct {
  uint64_t stamp, key, value;
} entry;

static entry turns[TABLE_SLOTS], lines[TABLE_SLOTS];
static uint64_t lane_stamp, simd_stamp;

/* A slot with an older stamp is free. NULL if the table is crowded, which leaves the load out of the sample. */
static entry *find(entry *table, uint64_t stamp, uint64_t key) {
  for (uint64_t probe = 0; probe < 32; probe++) {
    entry *e = &table[((key * 0x9E3779B97F4A7C15 >> 40) + probe) % TABLE_SLOTS];
    if (e->stamp != stamp) *e = (entry){stamp, key, 0};
    if (e->key == key) return e;
  }
  return NULL;
}

static void trace_load(uint64_t place, uint64_t address, uint64_t bytes) {
  entry *turn = find(turns, lane_stamp, place);
  if (!turn || ++turn->value > TRACED_TURNS) return;
  uint64_t request = (place * (TRACED_TURNS + 1) + turn->value) * 0xD6E8FEB86659FD93;
  entry *line = find(lines, simd_stamp, request ^ address / LINE_BYTES);
  if (!line) return;
  uint64_t touched = ((UINT64_C(1) << bytes) - 1) << address % LINE_BYTES;
  job->lines_fetched += !line->value;
  job->bytes_used += (uint64_t)__builtin_popcountll(touched & ~line->value);
  line->value |= touched;
}

/* Validates and counts one load or store, which the code at `place` makes. */
static inline void check(uint64_t address, uint64_t bytes, bool writes, uint64_t place) {
  if (address - stacks_start < stacks_bytes || (address >= own_start && address <= own_end)) return;
  for (const extent *e = job->extents; e < job->extents + job->extent_count; e++) {
    if (address < e->start || address + bytes > e->end || (writes && !e->writable)) continue;
    if (address % bytes) FAIL("an access of %d bytes is misaligned", (int)bytes);
    *(writes ? &job->bytes_written : &job->bytes_read) += bytes;
    if (job->traces && !writes) trace_load(place, address, bytes);
    return;
  }
  if (!is_own(address)) FAIL("a %s overruns its buffer", writes ? "store" : "load");
}

#define CALLER ((uint64_t)__builtin_return_address(0))
#define HOOKS(bytes)                                                                           \
  void __sanitizer_cov_load##bytes(uint64_t address) { check(address, bytes, false, CALLER); } \
  void __sanitizer_cov_store##bytes(uint64_t address) { check(address, bytes, true, 0); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

void __ubsan_handle_local_out_of_bounds_minimal(void) { FAIL("an access overruns a threadgroup or thread array"); }

static uint64_t buffers[32], scalars[128];

static void thread_main(void) {
  job->entry(buffers, scalars, group, current);
  stop(FINISHED, 0);
}

static uint32_t in_order(uint64_t position, uint64_t count) {
  return (uint32_t)(job->reversed ? count - 1 - position : position);
}

/* Whether these threads have all stopped at the same point. If not, it reports the divergence. */
static bool agree(uint32_t first, uint32_t count, bool on_matrices) {
  for (current = first; current < first + count; current++) {
    const fiber *a = &fibers[first], *b = &fibers[current];
    if (a->state != b->state || a->line != b->line) {
      bool shuffles = a->state == AT_SHUFFLE || b->state == AT_SHUFFLE;
      report("not all threads reach the %s at line %d", shuffles ? "shuffle" : "barrier", a->line ? a->line : b->line);
      return false;
    }
    if (on_matrices && a->matrix_trace != b->matrix_trace) return report("the lanes of a SIMD group diverge at a matrix"), false;
  }
  return true;
}

/* Runs the lanes of one SIMD group up to the next barrier, or to the end. False on a fault. */
static bool advance_simd_group(uint32_t first, uint32_t count) {
  do {
    simd_stamp++;
    for (uint32_t lane = 0; lane < count; lane++) {
      lane_stamp++;
      current = first + in_order(lane, count);
      switch_to(&scheduler, fibers[current].stack_pointer);
      if (*job->fault) return false;
    }
    if (!agree(first, count, true)) return false;
  } while (fibers[first].state == AT_SHUFFLE);
  return true;
}

static bool run_group(void) {
  uint32_t threads = (uint32_t)job->threads, simd_groups = (threads + LANES - 1) / LANES;
  for (uint32_t i = 0; i < threads; i++) {
    void **saved = (void **)(job->stacks + (i + 1) * job->stack_bytes) - SAVED_WORDS;
    saved[RESUME_WORD] = (void *)thread_main;
    fibers[i] = (fiber){.stack_pointer = saved};
  }
  do {
    for (uint32_t i = 0; i < simd_groups; i++) {
      uint32_t first = in_order(i, simd_groups) * LANES;
      if (!advance_simd_group(first, threads - first < LANES ? threads - first : LANES)) return false;
    }
    if (!agree(0, threads, false)) return false;
  } while (fibers[0].state == AT_BARRIER);
  return true;
}

/* One caller at a time. It stops at the first fault. */
__attribute__((visibility("default"))) void emulator_run(dispatch *given, uint64_t scalar_count) {
  job = given;
  stacks_start = (uint64_t)job->stacks, stacks_bytes = job->threads * job->stack_bytes;
  memcpy(buffers, job->buffers, job->extent_count * sizeof *buffers);
  memcpy(scalars, job->scalars, scalar_count * sizeof *scalars);
  for (uint64_t i = 0; i < job->groups; i++) {
    group = in_order(i, job->groups);
    if (!run_group()) return;
  }
}
