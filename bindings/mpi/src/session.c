/* Starts and ends with MPI, and counts the calls in between. */
#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "shim.h"

MPI_Comm private_self = MPI_COMM_NULL;
bool mpi_allows_aliasing;
/* A copy of MPI_COMM_WORLD for the final report. No message is sent on it, so a probe finds none. */
static MPI_Comm silent_world;

const char *const collective_names[COLLECTIVES] = {
    [ALLREDUCE] = "MPI_Allreduce",
    [REDUCE] = "MPI_Reduce",
    [REDUCE_SCATTER_BLOCK] = "MPI_Reduce_scatter_block",
    [REDUCE_SCATTER] = "MPI_Reduce_scatter",
    [ALLGATHER] = "MPI_Allgather",
    [ALLGATHERV] = "MPI_Allgatherv",
    [ALLTOALL] = "MPI_Alltoall",
    [ALLTOALLV] = "MPI_Alltoallv",
    [BCAST] = "MPI_Bcast",
    [GATHER] = "MPI_Gather",
    [SCATTER] = "MPI_Scatter",
    [BARRIER] = "MPI_Barrier",
};

enum { SERVED, FORWARDED };
static _Atomic uint64_t calls[COLLECTIVES][2];

/* One write for a line, so that those of several ranks do not mix. */
void say(const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "ringspan-mpi: %s\n", length < 0 ? format : text);
    if (length >= 0) free(text);
}

static void log_warning(const char *message, void *unused) {
    (void)unused;
    say("warning: %s", message);
}

/* A probe that finds nothing runs MPI's progress engine, for all communicators. MPICH skips that on
 * a communicator of one process. */
void advance_mpi(void *unused) {
    (void)unused;
    int found;
    PMPI_Iprobe(MPI_ANY_SOURCE, 0, silent_world, &found, MPI_STATUS_IGNORE);
}

bool tally(collective_t collective, int code) {
    int how = code == DECLINED ? FORWARDED : SERVED;
    atomic_fetch_add_explicit(&calls[collective][how], 1, memory_order_relaxed);
    return how == SERVED;
}

/* This process's calls so far. A program finds this with dlsym. */
void ringspan_mpi_calls(uint64_t *served, uint64_t *forwarded) {
    uint64_t sums[2] = {0, 0};
    for (int i = 0; i < COLLECTIVES; i++) {
        sums[SERVED] += calls[i][SERVED];
        sums[FORWARDED] += calls[i][FORWARDED];
    }
    if (served) *served = sums[SERVED];
    if (forwarded) *forwarded = sums[FORWARDED];
}

static bool wants_report(void) {
    static const char *const words[] = {"1", "true", "yes", "on", "0", "false", "no", "off", ""};
    const char *value = getenv("RINGSPAN_MPI_REPORT");
    if (value == NULL) return false;
    while (isspace((unsigned char)*value)) value++;
    size_t length = strlen(value);
    while (length > 0 && isspace((unsigned char)value[length - 1])) length--;
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        if (strlen(words[i]) == length && strncasecmp(value, words[i], length) == 0) return i < 4;
    say("warning: RINGSPAN_MPI_REPORT is \"%s\": it must be 1 or 0", value);
    return false;
}

/* Every rank takes part, since only rank 0's environment says whether to print. They also go on
 * together, however long their groups took to close: MPICH can hang if one finalizes long before another. */
static void report(void) {
    uint64_t own[COLLECTIVES][2], all[COLLECTIVES][2], sums[2] = {0, 0};
    for (int i = 0; i < COLLECTIVES; i++)
        for (int how = 0; how < 2; how++) own[i][how] = calls[i][how];
    int rank;
    int code = REAL(PMPI_Allreduce)(own, all, 2 * COLLECTIVES, MPI_UINT64_T, MPI_SUM, silent_world);
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (code != MPI_SUCCESS || rank != 0 || !wants_report()) return;
    say("%-24s %12s %12s", "calls of all ranks", "served", "left to MPI");
    for (int i = 0; i < COLLECTIVES; i++) {
        if (all[i][SERVED] == 0 && all[i][FORWARDED] == 0) continue;
        say("%-24s %12" PRIu64 " %12" PRIu64, collective_names[i], all[i][SERVED], all[i][FORWARDED]);
        sums[SERVED] += all[i][SERVED];
        sums[FORWARDED] += all[i][FORWARDED];
    }
    say("%-24s %12" PRIu64 " %12" PRIu64, "total", sums[SERVED], sums[FORWARDED]);
}

static int end_session(MPI_Comm comm, int key, void *value, void *unused) {
    (void)comm, (void)key, (void)value, (void)unused;
    close_groups();
    report();
    PMPI_Comm_free(&silent_world);
    return PMPI_Comm_free(&private_self);
}

/* MPI_Finalize first deletes the attributes of MPI_COMM_SELF, the newest first. Ours is the oldest,
 * so collectives in the program's own clean-up are still served. */
void start_session(void) {
    int key;
    /* In some MPIs, one of the two functions that start it calls the other. */
    static bool has_started;
    if (has_started) return;
    has_started = true;
    learn_types();
    find_gpu_drivers();
    /* The program may have a logger of its own, if it also uses the C library. */
    (void)ringspanSetLogger(log_warning, NULL);
    if (PMPI_Comm_dup(MPI_COMM_WORLD, &silent_world) != MPI_SUCCESS ||
        PMPI_Comm_dup(MPI_COMM_SELF, &private_self) != MPI_SUCCESS ||
        PMPI_Comm_set_errhandler(private_self, MPI_ERRORS_RETURN) != MPI_SUCCESS ||
        PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, end_session, &key, NULL) != MPI_SUCCESS ||
        PMPI_Comm_set_attr(MPI_COMM_SELF, key, NULL) != MPI_SUCCESS ||
        PMPI_Comm_free_keyval(&key) != MPI_SUCCESS || open_groups() != MPI_SUCCESS) {
        say("MPI has refused a communicator or an attribute at start-up");
        PMPI_Abort(MPI_COMM_WORLD, 1);
    }
    int both = 0;
    mpi_allows_aliasing = !REAL(PMPI_Allreduce)(&both, &both, 1, MPI_INT, MPI_SUM, private_self);
}
