/* Whether this processor has the kernels' instructions. */

#ifndef __aarch64__
#error "This network was exported for 64-bit ARM. Build it with a compiler for that."
#endif

#include <sys/auxv.h>

#define VECTORISED
#define LANES 4

static const int features[] = {
$features
};

static int processor_suits(void) {
    for (size_t n = 0; n < COUNT(features); n++)
        if (!(getauxval(AT_HWCAP) >> features[n] & 1)) return 0;
    return 1;
}
