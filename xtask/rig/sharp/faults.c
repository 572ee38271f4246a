/* The faults that SHARP_STANDIN asks for: FAULT[=CALL][,rank=R][,after=N]. */

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "standin.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

static const char *const KINDS[] = {
    [NONE] = "none",   [NO_STREAMING] = "no-streaming", [STUCK_STREAMING] = "stuck-streaming",
    [QUOTA] = "quota", [FAIL] = "fail",                 [WHOLE_LENGTH] = "whole-length",
    [HANG] = "hang",   [BLOCK] = "block",               [LATE] = "late",
    [NO_SMALL_TYPES] = "no-small-types", [WRONG_SIGN] = "wrong-sign",
};

static const char *const CALLS[] = {
    "init",          "caps_query",      "comm_init",            "reg_mr",          "post",
    "do_barrier_nb", "do_allreduce_nb", "do_reduce_scatter_nb", "do_allgather_nb", "progress",
    "req_test",      "req_free",        "dereg_mr",             "comm_destroy",    "finalize",
};

static struct told {
    uint64_t job;
    char *text;
    struct told *next;
} *_Atomic told;

_Atomic uint64_t sharp_standin_late_writes;

/* Takes the place of SHARP_STANDIN for one job, for tests that share a process. */
void sharp_standin_tell(uint64_t job, const char *text)
{
    struct told *entry = malloc(sizeof *entry);
    if (!entry || !(entry->text = strdup(text)))
        die("out of memory");
    entry->job = job;
    entry->next = told;
    while (!atomic_compare_exchange_weak(&told, &entry->next, entry))
        continue;
}

void die(const char *why)
{
    fprintf(stderr, "SHARP stand-in: %s\n", why);
    abort();
}

void block(void)
{
    for (;;)
        pause();
}

static size_t find(const char *const *names, size_t count, const char *name)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(names[i], name) == 0)
            return i;
    die("SHARP_STANDIN names an unknown fault or call");
}

static unsigned long number(const char *text)
{
    char *end = NULL;
    unsigned long value = text ? strtoul(text, &end, 10) : 0;
    if (end == text || *end)
        die("rank and after in SHARP_STANDIN each need a number");
    return value;
}

struct fault read_fault(uint64_t job, int rank)
{
    struct told *entry = told;
    while (entry && entry->job != job)
        entry = entry->next;
    const char *text = entry ? entry->text : getenv("SHARP_STANDIN");
    struct fault fault = {NONE, "", 0};
    if (!text || !*text)
        return fault;

    char *copy = strdup(text), *rest = copy;
    const char *call = NULL;
    bool mine = true;
    for (char *value; (value = strsep(&rest, ","));) {
        const char *key = strsep(&value, "=");
        if (strcmp(key, "rank") == 0) {
            mine = number(value) == (unsigned long)rank;
        } else if (strcmp(key, "after") == 0) {
            fault.after = number(value);
        } else {
            fault.kind = find(KINDS, COUNT(KINDS), key);
            call = value ? CALLS[find(CALLS, COUNT(CALLS), value)] : NULL;
        }
    }
    free(copy);
    strcpy(fault.call, call ? call : fault.after ? "post" : "comm_init");
    if (!mine)
        fault.kind = NONE;
    return fault;
}

bool suffers(const struct sharp_coll_context *context, enum fault_kind kind)
{
    const struct fault *fault = &context->fault;
    return fault->kind == kind && (fault->after == 0 || context->started > fault->after);
}

int enter(const struct sharp_coll_context *context, const char *call)
{
    const char *named = context->fault.call;
    if (context->comm.is_abandoned && strcmp(call, "dereg_mr") != 0 &&
        strcmp(call, "comm_destroy") != 0 && strcmp(call, "finalize") != 0)
        die("a group was used after its teardown began with a request outstanding");
    if (strcmp(named, call) != 0 && !(strcmp(named, "post") == 0 && strncmp(call, "do_", 3) == 0))
        return SHARP_COLL_SUCCESS;
    if (suffers(context, BLOCK))
        block();
    if (suffers(context, QUOTA))
        return SHARP_COLL_EQUOTA;
    return suffers(context, FAIL) ? INJECTED : SHARP_COLL_SUCCESS;
}

static void *write_late(void *argument)
{
    struct request *request = argument;
    while (!request->context->is_finalizing) {
        memset(request->output.buffer.ptr, 0xa5, request->output.buffer.length);
        sharp_standin_late_writes++;
        usleep(20000);
    }
    return NULL;
}

/* Writes until the context ends, so that some write is late whenever the caller gives up. */
void keep_writing(struct request *request)
{
    if (pthread_create(&request->writer, NULL, write_late, request) != 0)
        die("cannot start a thread");
    request->has_writer = true;
}

void stop_writing(struct sharp_coll_context *context)
{
    context->is_finalizing = true;
    for (int i = 0; i < MAX_REQUESTS; i++)
        if (context->comm.requests[i].has_writer)
            pthread_join(context->comm.requests[i].writer, NULL);
}
