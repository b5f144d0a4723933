/* The plan: what to copy where, and which steps of net_kernels.o to take in between. */

#define _DEFAULT_SOURCE /* POSIX, even under -std=c99 */

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "net.h"

#if NET_EXPORT_ID != 0x$identity
#error "net.h comes from another export than net.c."
#endif

/* Its name holds the export's number, so that another export's object does not link. */
void net_walk_$identity(int64_t first, int64_t count, char *constants, char *arena,
    char *scratch, int64_t seat, int64_t seats, char *counters, int64_t *bell, int64_t until);
#define walk_steps net_walk_$identity

#define ALIGNMENT $alignment
#define WEIGHT_BYTES ((size_t)$weight_bytes) /* all that follows the file's heading */
#define WEIGHTS_START $weights_start
#define ARENA_BYTES ((size_t)$arena_bytes)
#define SCRATCH_BYTES ((size_t)$scratch_bytes)
#define COUNTER_BYTES ((size_t)$counter_bytes)
#define STEPS $steps
#define INTEGERS_BELOW $integers_below /* in magnitude, or a float could not hold them */

typedef enum { WALK, COPY, PUT, TAKE } Verb; /* PUT and TAKE convert to floats, and back */
typedef enum { FLOAT32, INT64, INT32, UINT8, BOOL } Element;
enum { INTEGER_ALARM, INDEX_ALARM, ALARMS }; /* floats at the arena's start, which kernels set */
enum { ARENA, WEIGHTS, INPUT, OUTPUT = INPUT + NET_INPUTS, SPACES = OUTPUT + NET_OUTPUTS };

typedef struct {
    int space;
    int64_t offset;
} Place;

typedef struct {
    int64_t bounds; /* in the weights: a low and a high one that all channels allow, then each's */
    int64_t channels, run; /* so many elements in a row belong to one channel */
    int64_t plane;         /* so many are one picture; with 0, fill values are not looked for */
} Guard;

typedef struct {
    Verb verb;
    int64_t first, count; /* steps for WALK, bytes for COPY, and otherwise elements */
    Place from, to;
    Element element; /* of the caller's tensor */
    Guard guard;     /* with no channels, there is none */
} Action;

static const Action actions[] = {
$actions
};

/* The step at which each layer ends. */
static const int64_t layer_ends[NET_LAYERS] = {
$layer_ends
};

const net_layer net_layers[NET_LAYERS] = {
$layers
};

const int net_input_count = NET_INPUTS, net_output_count = NET_OUTPUTS;

const net_tensor net_inputs[NET_INPUTS] = {
$inputs
};

const net_tensor net_outputs[NET_OUTPUTS] = {
$outputs
};

#define COUNT(array) (sizeof(array) / sizeof *(array))
