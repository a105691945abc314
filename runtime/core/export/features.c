/* Whether this CPU has what the kernels use. Like all of the core, it is built for the baseline. */
#include "model.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <string.h>

/* Bits of XCR0: the register state that the operating system saves. */
enum { SAVES_AVX = 0x6, SAVES_AVX512 = 0xe6, SAVES_APX = 1 << 19 };

/* An instruction faults unless the system also saves its registers. */
static bool system_saves(uint32_t wanted) {
  uint32_t a, b, c, d;
  __cpuid(1, a, b, c, d);
  if (!(c & bit_OSXSAVE)) return false;
  __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return (a & wanted) == wanted;
}

static bool has(const model_feature *feature) {
  uint32_t words[4];
  if (!__get_cpuid_count(feature->leaf, feature->subleaf, &words[0], &words[1], &words[2], &words[3]))
    return false;
  if (!(words[feature->word] >> feature->bit & 1)) return false;
  if (!strcmp(feature->name, "avx")) return system_saves(SAVES_AVX);
  if (!strcmp(feature->name, "avx512f")) return system_saves(SAVES_AVX512);
  return strcmp(feature->name, "egpr") || system_saves(SAVES_APX);
}
#elif defined(__APPLE__)
#include <sys/sysctl.h>

static bool has(const model_feature *feature) {
  int present = 0;
  size_t bytes = sizeof present;
  return !*feature->sysctl || (!sysctlbyname(feature->sysctl, &present, &bytes, NULL, 0) && present);
}
#else
#include <sys/auxv.h>

static bool has(const model_feature *feature) {
  return getauxval(feature->word ? AT_HWCAP2 : AT_HWCAP) >> feature->bit & 1;
}
#endif

bool model_fits_cpu(void) {
  for (const model_feature *feature = model.features; feature->name; feature++)
    if (!has(feature)) return false;
  return true;
}
