/* Running the plan. */

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

static net_status put_integers(const Action *action, const void *from, float *to) {
    for (int64_t n = 0; n < action->count; n++) {
        int64_t value = action->element == INT64 ? ((const int64_t *)from)[n]
                                                 : ((const int32_t *)from)[n];
        if (value <= -INTEGERS_BELOW || value >= INTEGERS_BELOW) return NET_INTEGER_OUT_OF_RANGE;
        to[n] = (float)value;
    }
    return NET_OK;
}

/* The kernels take everything as floats. */
static net_status put(const Action *action, const void *from, float *to, char *weights) {
    const uint8_t *bytes = from;
    int64_t count = action->count;
    net_status status = NET_OK;
    if (action->element == FLOAT32)
        memcpy(to, from, (size_t)count * sizeof *to);
    else if (action->element == UINT8)
        for (int64_t n = 0; n < count; n++) to[n] = bytes[n];
    else if (action->element == BOOL)
        for (int64_t n = 0; n < count; n++) to[n] = bytes[n] != 0;
    else
        status = put_integers(action, from, to);
    return status || !action->guard.channels ? status : check_guard(action, to, weights);
}

static void take(const Action *action, const float *from, void *to) {
    int64_t count = action->count;
    if (action->element == FLOAT32)
        memcpy(to, from, (size_t)count * sizeof *from);
    else if (action->element == INT64)
        for (int64_t n = 0; n < count; n++) ((int64_t *)to)[n] = (int64_t)from[n];
    else if (action->element == INT32)
        for (int64_t n = 0; n < count; n++) ((int32_t *)to)[n] = (int32_t)from[n];
    else
        for (int64_t n = 0; n < count; n++) ((uint8_t *)to)[n] = (uint8_t)from[n];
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

static net_status walk(Team *team, const Action *action, double *ms) {
    float *alarms = (void *)team->arena;
    memset(alarms, 0, ALARMS * sizeof *alarms);
    if (ms)
        walk_by_layers(team, action->first, action->first + action->count, ms);
    else
        walk_together(team, action->first, action->count);
    if (alarms[INTEGER_ALARM]) return NET_INTEGER_OUT_OF_RANGE;
    return alarms[INDEX_ALARM] ? NET_INDEX_OUT_OF_RANGE : NET_OK;
}

static net_status act(Team *team, const Action *action, char *const *spaces, double *ms) {
    if (action->verb == WALK) return walk(team, action, ms);
    const void *from = spaces[action->from.space] + action->from.offset;
    void *to = spaces[action->to.space] + action->to.offset;
    double start = ms ? now_ms() : 0;
    net_status status = NET_OK;
    if (action->verb == COPY)
        memcpy(to, from, (size_t)action->count);
    else if (action->verb == PUT)
        status = put(action, from, to, team->weights);
    else
        take(action, from, to);
    if (ms) ms[NET_LAYERS - 1] += now_ms() - start;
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
