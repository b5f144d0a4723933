/* Whether this processor has the kernels' instructions. */

#ifndef __x86_64__
#error "This network was exported for x86-64. Export it again with target='neon' for ARM."
#endif

#include <cpuid.h>

#define VECTORISED __attribute__((target("avx2"))) /* which every target has */
#define LANES 8

enum { EAX, EBX, ECX, EDX };

static const struct {
    unsigned leaf, part, word, bit;
} features[] = {
    {1, 0, ECX, 27}, /* xgetbv */
$features
};

static int processor_suits(void) {
    for (size_t n = 0; n < COUNT(features); n++) {
        unsigned w[4];
        if (!__get_cpuid_count(features[n].leaf, features[n].part, w, w + 1, w + 2, w + 3) ||
            !(w[features[n].word] >> features[n].bit & 1))
            return 0;
    }
    /* The system must also save the wide registers when it changes threads. */
    unsigned saved, unused, needed = $saved_registers;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    return (saved & needed) == needed;
}
