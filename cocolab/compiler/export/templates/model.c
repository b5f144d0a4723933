/* Making a model, and ending it. */

#define MOST_THREADS $most_threads

struct net_model {
    Team team;
    pthread_mutex_t turn;
    Weights weights;
    void *memory;
    Seat seats[];
};

static int usual_threads(void) {
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
    return cores > 0 && cores < NET_THREADS ? (int)cores : NET_THREADS;
}

/* One block holds all that is written, with room for a vector's load to pass the end of any part. */
static net_status allocate(net_model *model) {
    Team *team = &model->team;
    size_t each = SCRATCH_BYTES + ALIGNMENT + STEPS * COUNTER_BYTES;
    size_t bytes = 2 * ALIGNMENT + ARENA_BYTES + (size_t)team->size * each;
    if (posix_memalign(&model->memory, ALIGNMENT, bytes)) return NET_NO_MEMORY;
    team->bell = memset(model->memory, 0, bytes);
    team->weights = model->weights.contents + WEIGHTS_START;
    team->arena = (char *)model->memory + 2 * ALIGNMENT;
    for (int n = 0; n < team->size; n++) {
        Seat *seat = &team->seats[n];
        seat->team = team;
        seat->scratch = team->arena + ARENA_BYTES + (size_t)n * each;
        seat->job.counters = seat->scratch + SCRATCH_BYTES + ALIGNMENT;
    }
    return NET_OK;
}

static net_status create(
    net_model **made, const char *path, const void *weights, size_t bytes, int threads) {
    if (made) *made = NULL;
    if (!made || !(path || weights) || threads < 0 || threads > MOST_THREADS)
        return NET_BAD_ARGUMENT;
    if (!processor_suits()) return NET_UNSUITABLE_PROCESSOR;
    threads = threads ? threads : usual_threads();
    net_model *model = calloc(1, sizeof *model + (size_t)threads * sizeof(Seat));
    if (!model) return NET_NO_MEMORY;
    Team *team = &model->team;
    team->seats = model->seats;
    team->size = threads;
    pthread_mutex_init(&model->turn, NULL);
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->news, NULL);

    model->weights.file = -1;
    net_status status =
        path ? map_weights(&model->weights, path) : copy_weights(&model->weights, weights, bytes);
    if (!status) status = allocate(model);
    if (!status) status = start_helpers(team);
    if (status)
        net_destroy(model);
    else
        *made = model;
    return status;
}

net_status net_create(net_model **model, const char *weights_path, int threads) {
    return create(model, weights_path, NULL, 0, threads);
}

net_status net_create_from_memory(
    net_model **model, const void *weights, size_t bytes, int threads) {
    return create(model, NULL, weights, bytes, threads);
}

void net_destroy(net_model *model) {
    if (!model) return;
    end_helpers(&model->team);
    pthread_cond_destroy(&model->team.news);
    pthread_mutex_destroy(&model->team.lock);
    pthread_mutex_destroy(&model->turn);
    release_weights(&model->weights);
    free(model->memory);
    free(model);
}

int net_threads(const net_model *model) { return model ? model->team.size : 0; }

const char *net_message(net_status status) {
    switch (status) {
    case NET_OK:
        return "All is well.";
    case NET_BAD_ARGUMENT:
        return "A pointer is NULL, or threads is not from 0 to $most_threads.";
    case NET_UNSUITABLE_PROCESSOR:
        return "This processor lacks the instructions of the target " NET_TARGET
               ". Export the network for another.";
    case NET_NO_MEMORY:
        return "There is not enough memory.";
    case NET_NO_THREADS:
        return "The system would not start so many threads.";
    case NET_CANNOT_READ_WEIGHTS:
        return "The weights file is missing, or cannot be read.";
    case NET_NOT_WEIGHTS:
        return "These are not weights that cocolab exported. Give net.weights.";
    case NET_OTHER_WEIGHTS:
        return "These weights come from another export than this program's code. "
               "Use the files of one export together.";
    case NET_DAMAGED_WEIGHTS:
        return "The weights are damaged or cut short. Copy them again.";
    case NET_INDEX_OUT_OF_RANGE:
        return "An index is not a row of its embedding, or lies outside the axis that it picks "
               "from.";
    case NET_INTEGER_OUT_OF_RANGE:
        return "An integer, given or computed, has a magnitude of 2**24 or more, or comes of NaN "
               "or of a division by zero.";
    case NET_INPUT_OUT_OF_RANGE:
        return "An input holds NaN, infinity, a fill value, or a value far from those that int8 "
               "was calibrated on. Replace it, or export in float32 with fast_math=False.";
    case NET_CHANGED_WEIGHTS:
        return "The weights file was written over while in use. Create the model again, and "
               "replace such a file with mv, not cp.";
    }
    return "That is not a status.";
}
