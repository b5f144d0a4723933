/* The weights hold offsets that the kernels follow unchecked, so only their own will do. */

typedef struct {
    char magic[8];
    uint32_t version, checksum;
    uint64_t export_id, bytes;
} Heading;

static const Heading own_heading = {
    {$magic}, $version, ${checksum}u, NET_EXPORT_ID, WEIGHT_BYTES};

static net_status check_heading(const void *start, size_t bytes) {
    Heading found;
    if (bytes < sizeof found) return NET_NOT_WEIGHTS;
    memcpy(&found, start, sizeof found);
    if (memcmp(found.magic, own_heading.magic, sizeof found.magic)) return NET_NOT_WEIGHTS;
    if (found.version != own_heading.version || found.export_id != own_heading.export_id)
        return NET_OTHER_WEIGHTS;
    return memcmp(&found, &own_heading, sizeof found) ? NET_DAMAGED_WEIGHTS : NET_OK;
}

/* zlib's CRC-32. */
static net_status check_contents(const char *weights) {
    uint32_t table[256], sum = UINT32_MAX;
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t rest = byte;
        for (int bit = 0; bit < 8; bit++) rest = rest >> 1 ^ (rest & 1 ? 0xedb88320u : 0);
        table[byte] = rest;
    }
    for (const char *next = weights; next != weights + WEIGHT_BYTES; next++)
        sum = sum >> 8 ^ table[(sum ^ (unsigned char)*next) & 255];
    return ~sum == own_heading.checksum ? NET_OK : NET_DAMAGED_WEIGHTS;
}

static net_status copy_weights(char *weights, const char *given, size_t bytes) {
    net_status status = check_heading(given, bytes);
    if (status) return status;
    if (bytes != sizeof(Heading) + WEIGHT_BYTES) return NET_DAMAGED_WEIGHTS;
    memcpy(weights, given + sizeof(Heading), WEIGHT_BYTES);
    return check_contents(weights);
}

static net_status read_weights(char *weights, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return NET_CANNOT_READ_WEIGHTS;
    Heading found;
    net_status status = check_heading(&found, fread(&found, 1, sizeof found, file));
    if (!status && (fread(weights, 1, WEIGHT_BYTES, file) != WEIGHT_BYTES || getc(file) != EOF))
        status = NET_DAMAGED_WEIGHTS;
    if (ferror(file)) status = NET_CANNOT_READ_WEIGHTS;
    fclose(file);
    return status ? status : check_contents(weights);
}
