/* The weights hold offsets that the kernels follow unchecked, so only their own will do.
 *
 * Their file is mapped, not read: fresh memory for a copy would take longer than all else.
 */

typedef struct {
    char magic[8];
    uint32_t version, checksum;
    uint64_t export_id, bytes;
} Heading;

static const Heading own_heading = {
    {$magic}, $version, ${checksum}u, NET_EXPORT_ID, WEIGHT_BYTES};

#define FILE_BYTES (sizeof(Heading) + WEIGHT_BYTES)

typedef struct {
    char *contents;          /* of the whole file, or NULL */
    int file;                /* -1 for a copy */
    struct timespec checked; /* when the file had last been written, as of its last check */
} Weights;

static net_status check_heading(const void *start, size_t bytes) {
    Heading found;
    if (bytes < sizeof found) return NET_NOT_WEIGHTS;
    memcpy(&found, start, sizeof found);
    if (memcmp(found.magic, own_heading.magic, sizeof found.magic)) return NET_NOT_WEIGHTS;
    if (found.version != own_heading.version || found.export_id != own_heading.export_id)
        return NET_OTHER_WEIGHTS;
    int is_whole = bytes == FILE_BYTES && !memcmp(&found, &own_heading, sizeof found);
    return is_whole ? NET_OK : NET_DAMAGED_WEIGHTS;
}

/* zlib's CRC-32, at the speed of memory.
 *
 * Its polynomial divides x^300 + x^155 + x^117 + x^89 + 1, and still does with a whole word for x.
 * Dividing by that takes four XORs a word, and leaves only 300 words to go through bit by bit.
 */
enum { DEGREE = 300, BATCH = 2048 };

static inline uint64_t carried(const uint64_t *earlier) {
    return earlier[0] ^ earlier[89] ^ earlier[117] ^ earlier[155];
}

VECTORISED static uint32_t checksum_of(const uint64_t *words, size_t count) {
    uint64_t quotient[DEGREE + BATCH] = {UINT32_MAX}; /* the CRC's initial value */
    while (count > DEGREE) {
        size_t taken = count >= DEGREE + BATCH ? BATCH : 1;
        if (taken == BATCH) /* a fixed length, which compilers vectorise */
            for (size_t n = 0; n < BATCH; n++)
                quotient[DEGREE + n] = words[n] ^ carried(quotient + n);
        else
            quotient[DEGREE] = *words ^ carried(quotient);
        memmove(quotient, quotient + taken, DEGREE * sizeof *quotient);
        words += taken;
        count -= taken;
    }
    memset(quotient + DEGREE, 0, DEGREE * sizeof *quotient);
    uint64_t sum = 0;
    for (size_t n = 0; n < count; n++) {
        sum ^= words[n] ^ carried(quotient + n);
        for (int bit = 0; bit < 64; bit++) sum = sum >> 1 ^ (sum & 1 ? 0xedb88320u : 0);
    }
    return ~(uint32_t)sum;
}

static net_status check_contents(const char *contents) {
    const uint64_t *words = (const void *)(contents + sizeof(Heading));
    uint32_t found = checksum_of(words, WEIGHT_BYTES / sizeof *words);
    return found == own_heading.checksum ? NET_OK : NET_DAMAGED_WEIGHTS;
}

static int map(Weights *weights, int access, int kind) {
    void *start = mmap(NULL, FILE_BYTES, access, MAP_PRIVATE | MAP_POPULATE | kind, weights->file, 0);
    weights->contents = start == MAP_FAILED ? NULL : start;
    return start != MAP_FAILED;
}

static net_status copy_weights(Weights *weights, const char *given, size_t bytes) {
    net_status status = check_heading(given, bytes);
    if (status) return status;
    if (!map(weights, PROT_READ | PROT_WRITE, MAP_ANONYMOUS)) return NET_NO_MEMORY;
    return check_contents(memcpy(weights->contents, given, bytes));
}

static net_status map_weights(Weights *weights, const char *path) {
    struct stat now;
    Heading found = {{0}, 0, 0, 0, 0};
    weights->file = open(path, O_RDONLY | O_CLOEXEC);
    if (weights->file < 0 || fstat(weights->file, &now) ||
        pread(weights->file, &found, sizeof found, 0) < 0)
        return NET_CANNOT_READ_WEIGHTS;
    net_status status = check_heading(&found, (size_t)now.st_size);
    if (status) return status;
    if (!map(weights, PROT_READ, 0)) return NET_CANNOT_READ_WEIGHTS;
    weights->checked = now.st_mtim;
    return check_contents(weights->contents);
}

/* A mapped file that is written over, as by cp, changes under its model. So look before each run. */
static net_status check_unchanged(Weights *weights) {
    struct stat now;
    if (weights->file < 0) return NET_OK;
    if (fstat(weights->file, &now) || (size_t)now.st_size != FILE_BYTES) return NET_CHANGED_WEIGHTS;
    if (!memcmp(&now.st_mtim, &weights->checked, sizeof now.st_mtim)) return NET_OK;
    if (check_contents(weights->contents)) return NET_CHANGED_WEIGHTS;
    weights->checked = now.st_mtim;
    return NET_OK;
}

static void release_weights(Weights *weights) {
    if (weights->contents) munmap(weights->contents, FILE_BYTES);
    if (weights->file >= 0) close(weights->file);
}
