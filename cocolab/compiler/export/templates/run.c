/* Running the plan. */

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

/* The kernels take everything as floats. Each index is read once, so it is used as checked. */
static net_status convert(const Action *action, const void *from, float *to) {
    for (int64_t n = 0; n < action->count; n++) {
        int64_t value = action->verb == FROM_INT64   ? ((const int64_t *)from)[n]
                        : action->verb == FROM_INT32 ? ((const int32_t *)from)[n]
                                                     : ((const uint8_t *)from)[n];
        if (action->below && (value < 0 || value >= action->below)) return NET_INDEX_OUT_OF_RANGE;
        to[n] = (float)(action->verb == FROM_BOOL ? value != 0 : value);
    }
    return NET_OK;
}

static void walk_by_layers(Team *team, int64_t first, int64_t end, double *ms) {
    for (int layer = 0; first < end; layer++) {
        int64_t stop = layer_ends[layer] < end ? layer_ends[layer] : end;
        if (stop <= first) continue;
        double start = now_ms();
        walk_together(team, first, stop - first);
        ms[layer] += now_ms() - start;
        first = stop;
    }
}

static net_status act(Team *team, const Action *action, char *const *spaces, double *ms) {
    const char *from = spaces[action->from.space] + action->from.offset;
    void *to = spaces[action->to.space] + action->to.offset;
    double start = ms ? now_ms() : 0;
    net_status status = NET_OK;
    if (action->verb == WALK && ms)
        walk_by_layers(team, action->first, action->first + action->count, ms);
    else if (action->verb == WALK)
        walk_together(team, action->first, action->count);
    else if (action->verb == COPY)
        memcpy(to, from, (size_t)action->count);
    else if (action->verb == GUARDED_COPY)
        status = copy_guarded(action, (const void *)from, to, team->weights);
    else
        status = convert(action, from, to);
    if (ms && action->verb != WALK) ms[NET_LAYERS - 1] += now_ms() - start;
    return status;
}

net_status net_run_arrays(
    net_model *model, const void *const *inputs, void *const *outputs, double *ms) {
    if (!model || !inputs || !outputs) return NET_BAD_ARGUMENT;
    char *spaces[SPACES] = {model->team.arena, model->team.weights};
    memcpy(spaces + INPUT, inputs, NET_INPUTS * sizeof *inputs);
    memcpy(spaces + OUTPUT, outputs, NET_OUTPUTS * sizeof *outputs);
    for (int n = 0; n < SPACES; n++)
        if (!spaces[n]) return NET_BAD_ARGUMENT;
    if (ms) memset(ms, 0, NET_LAYERS * sizeof *ms);

    pthread_mutex_lock(&model->turn);
    net_status status = check_unchanged(&model->weights);
    for (size_t n = 0; n < COUNT(actions) && !status; n++)
        status = act(&model->team, &actions[n], spaces, ms);
    pthread_mutex_unlock(&model->turn);
    return status;
}

net_status net_run(
    net_model *model,
    $parameters) {
    const void *inputs[] = {$input_names};
    void *outputs[] = {$output_names};
    return net_run_arrays(model, inputs, outputs, NULL);
}
