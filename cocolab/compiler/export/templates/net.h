/* A compiled network for $machine.
 *
 * Build net.c with your program, and link net_kernels.o and the system's threads (-pthread).
 * Or run make, and link the shared library. net.weights is read when the program runs.
 */
#ifndef NET_H_INCLUDED
#define NET_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The files of one export share this number, and work only together. */
#define NET_EXPORT_ID UINT64_C(0x$identity)
#define NET_TARGET "$target"
/* The threads that the work was divided for. Exported for 1, a network gains nothing from more. */
#define NET_THREADS $threads

/* Tensors are in torch's order, with no gaps. A SIZE counts elements. */
#define NET_INPUTS $input_count
#define NET_OUTPUTS $output_count
$shapes

typedef enum {
    NET_OK,
    NET_BAD_ARGUMENT,
    NET_UNSUITABLE_PROCESSOR,
    NET_NO_MEMORY,
    NET_NO_THREADS,
    NET_CANNOT_READ_WEIGHTS,
    NET_NOT_WEIGHTS,
    NET_OTHER_WEIGHTS,
    NET_DAMAGED_WEIGHTS,
    NET_INDEX_OUT_OF_RANGE,
    NET_INPUT_OUT_OF_RANGE,
    NET_CHANGED_WEIGHTS,
    NET_INTEGER_OUT_OF_RANGE
} net_status;

/* A sentence for people. */
const char *net_message(net_status status);

typedef struct net_model net_model;

/* `threads` includes the caller. With 0, it is NET_THREADS, or the number of cores if that is less.
 * On failure, *model is NULL. The file is mapped, so do not write into it while the model lasts. */
net_status net_create(net_model **model, const char *weights_path, int threads);

/* From the contents of net.weights, which are copied. */
net_status net_create_from_memory(
    net_model **model, const void *weights, size_t bytes, int threads);

/* Outputs may not overlap inputs. Calls on one model take turns; several models run at once. */
net_status net_run(
    net_model *model,
    $parameters);

/* Ends the model's threads and frees its memory. NULL is allowed. */
void net_destroy(net_model *model);

/* The rest is for programs that work with any network. */

int net_threads(const net_model *model);

typedef struct {
    const char *name;
    const char *type; /* as torch calls it, such as "float32" */
    int rank; /* 0 for a scalar */
    const int64_t *shape;
    size_t bytes;
} net_tensor;

extern const int net_input_count, net_output_count;
extern const net_tensor net_inputs[NET_INPUTS];
extern const net_tensor net_outputs[NET_OUTPUTS];

typedef struct {
    const char *name;
    const char *kernel;
    const char *precision;
    int64_t flops;        /* without the zero weights */
    int64_t weight_bytes; /* as stored, without their indices */
} net_layer;

/* The last stands for copying the inputs and outputs. */
#define NET_LAYERS $layer_count
extern const net_layer net_layers[NET_LAYERS];

/* Like net_run. Unless `ms` is NULL, it stops after each layer, and gives NET_LAYERS times. */
net_status net_run_arrays(
    net_model *model, const void *const *inputs, void *const *outputs, double *ms);

#ifdef __cplusplus
}
#endif

#endif
