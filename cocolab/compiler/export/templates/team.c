/* The helper threads. They last as long as their model, and sleep while it is idle.
 *
 * A walk waits for chunks and never for threads, so a late helper may still be reading the
 * counters of a walk that is over. Each helper holds one job at most, so of as many jobs as
 * there are seats, one is always free.
 */

typedef struct {
    int64_t first, count, number;
    int holders;
    char *counters;
} Job;

typedef struct {
    struct Team *team;
    pthread_t thread;
    char *scratch;
    Job job; /* anybody's to use */
} Seat;

typedef struct Team {
    char *weights, *arena;
    int64_t *bell; /* rung by each walk as it starts */
    Seat *seats;   /* the caller has the first */
    int size, helpers, is_leaving;
    Job *latest;
    int64_t jobs_posted;
    pthread_mutex_t lock;
    pthread_cond_t news;
} Team;

static void work(Team *team, Seat *seat, const Job *job, int64_t until) {
    walk_steps(job->first, job->count, team->weights, team->arena, seat->scratch,
        seat - team->seats, team->size, job->counters, team->bell, until);
}

static void *help(void *own_seat) {
    Seat *seat = own_seat;
    Team *team = seat->team;
    int64_t seen = 0;
    pthread_mutex_lock(&team->lock);
    while (!team->is_leaving) {
        if (seen == team->jobs_posted) {
            pthread_cond_wait(&team->news, &team->lock);
            continue;
        }
        Job *job = team->latest;
        seen = job->number;
        job->holders++;
        pthread_mutex_unlock(&team->lock);
        work(team, seat, job, seen + 1); /* and stay awake for a moment, in case another follows */
        pthread_mutex_lock(&team->lock);
        job->holders--;
    }
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

static void walk_together(Team *team, int64_t first, int64_t count) {
    pthread_mutex_lock(&team->lock);
    Seat *spare = team->seats;
    while (spare->job.holders) spare++;
    Job *job = team->latest = &spare->job;
    job->first = first;
    job->count = count;
    job->number = ++team->jobs_posted;
    memset(job->counters, 0, (size_t)count * COUNTER_BYTES);
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->news);
    work(team, team->seats, job, 0);
}

static net_status start_helpers(Team *team) {
    for (; team->helpers < team->size - 1; team->helpers++) {
        Seat *seat = &team->seats[team->helpers + 1];
        if (pthread_create(&seat->thread, NULL, help, seat)) return NET_NO_THREADS;
    }
    return NET_OK;
}

static void end_helpers(Team *team) {
    pthread_mutex_lock(&team->lock);
    team->is_leaving = 1;
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->news);
    for (; team->helpers; team->helpers--) pthread_join(team->seats[team->helpers].thread, NULL);
}
