/* Checking an input as it is copied in, for values that Winograd's method or int8 cannot carry. */

/* A fill value stands alone: nothing lies between these shares of it, but something below. */
#define NEAR_SHARE ${near_share}f
#define FAR_SHARE ${far_share}f

typedef union {
    float value;
    int32_t bits; /* without the sign, they compare as the magnitudes do */
} Number;

static inline Number magnitude(float value) {
    Number size = {value};
    size.bits &= INT32_MAX;
    return size;
}

/* The largest magnitude, or -1 if a value is NaN or beyond the bounds. */
VECTORISED static float largest_within(const float *values, int64_t count, const float *bounds) {
    int32_t outside[LANES] = {0}, largest[LANES] = {0};
    float last[LANES], low = bounds[0], high = bounds[1];
    for (int lane = 0; lane < LANES; lane++) last[lane] = values[count - 1 - lane % count];
    for (int64_t n = 0; n < count; n += LANES) {
        const float *vector = n + LANES <= count ? values + n : last;
        for (int lane = 0; lane < LANES; lane++) {
            int32_t size = magnitude(vector[lane]).bits;
            outside[lane] |= !(vector[lane] >= low) | !(vector[lane] <= high);
            largest[lane] = size > largest[lane] ? size : largest[lane];
        }
    }
    Number most = {0};
    for (int lane = 0; lane < LANES; lane++) {
        if (outside[lane]) return -1;
        if (largest[lane] > most.bits) most.bits = largest[lane];
    }
    return most.value;
}

/* Whole planes of large values are a channel in other units, and harm no neighbour. */
static int has_fill_value(const float *values, int64_t count, float largest, int64_t plane) {
    int has_small = 0, has_mixed_plane = 0;
    for (int64_t start = 0; start < count; start += plane) {
        int64_t large = 0;
        for (int64_t n = start; n < start + plane; n++) {
            float size = magnitude(values[n]).value;
            if (size < NEAR_SHARE * largest && size >= FAR_SHARE * largest) return 0;
            large += size >= NEAR_SHARE * largest;
            has_small |= size < FAR_SHARE * largest && size > 0;
        }
        has_mixed_plane |= large > 0 && large < plane;
    }
    return has_small && has_mixed_plane;
}

static net_status check_guard(const Action *action, const float *to, char *weights) {
    const Guard *guard = &action->guard;
    const float *bounds = (const void *)(weights + guard->bounds);
    float largest = largest_within(to, action->count, bounds);
    if (largest < 0) /* beyond what all channels allow, but each may fit its own */
        for (int64_t start = 0, channel = 0; start < action->count; start += guard->run) {
            float own = largest_within(to + start, guard->run, bounds + 2 + 2 * channel);
            if (own < 0) return NET_INPUT_OUT_OF_RANGE;
            largest = own > largest ? own : largest;
            channel = channel + 1 < guard->channels ? channel + 1 : 0;
        }
    if (guard->plane && has_fill_value(to, action->count, largest, guard->plane))
        return NET_INPUT_OUT_OF_RANGE;
    return NET_OK;
}
