/* The stand-in's start-up and teardown. */

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

const struct sharp_coll_config sharp_coll_default_config = {.from_defaults = 1};

int sharp_coll_init(struct sharp_coll_init_spec *spec, struct sharp_coll_context **result)
{
    if (spec->unused || !spec->config.from_defaults || spec->world_rank < 0 ||
        spec->world_rank >= spec->world_size)
        return INVALID;
    if (spec->config.ib_dev_list && !strchr(spec->config.ib_dev_list, ':'))
        return SHARP_COLL_EDEV;

    struct sharp_coll_context context = {.spec = *spec};
    context.fault = read_fault(spec->job_id, spec->world_rank);
    const char *enabled = getenv("SHARP_COLL_ENABLE_SAT");
    context.streaming = enabled && atoi(enabled) && context.fault.kind != NO_STREAMING;
    int status = enter(&context, "init");
    if (status < 0)
        return status;

    uint64_t job = spec->job_id;
    if (spec->oob_colls.bcast(spec->oob_ctx, &job, sizeof job, 0))
        return SHARP_COLL_EOOB;
    if (job != spec->job_id)
        return INVALID;
    if (!(*result = malloc(sizeof context)))
        return SHARP_COLL_ENOMEM;
    **result = context;
    return SHARP_COLL_SUCCESS;
}

uint64_t offered_dtypes(const struct sharp_coll_context *context)
{
    uint64_t small =
        1ULL << SHARP_DTYPE_BFLOAT16 | 1ULL << SHARP_DTYPE_INT8 | 1ULL << SHARP_DTYPE_UINT8;
    return 0xfffULL << SHARP_DTYPE_BFLOAT16 & ~(context->fault.kind == NO_SMALL_TYPES ? small : 0);
}

int sharp_coll_caps_query(struct sharp_coll_context *context, struct sharp_coll_caps *caps)
{
    caps->resources.osts_per_group = MAX_REQUESTS;
    caps->support_mask.feature_mask = context->streaming ? SHARP_FEATURE_SAT : 0;
    caps->support_mask.dtypes = offered_dtypes(context);
    caps->support_mask.reduce_ops = 0x3fULL << SHARP_OP_BAND;
    return enter(context, "caps_query");
}

static size_t file_bytes(const struct sharp_coll_context *context)
{
    return context->spec.world_size * sizeof *context->comm.cells;
}

/* The last rank, which is the root so that a root other than 0 is tried, hears from every rank
 * whether it has mapped the file, and tells them all. */
static int agree(const struct sharp_coll_init_spec *spec, void *oob, bool mapped)
{
    int root = spec->world_size - 1, mine = mapped ? spec->world_rank : -1;
    int all[spec->world_size], status = SHARP_COLL_SUCCESS;
    bool is_root = spec->world_rank == root;
    if (spec->oob_colls.gather(oob, root, &mine, is_root ? all : NULL, sizeof mine))
        return SHARP_COLL_EOOB;
    for (int rank = 0; is_root && rank < spec->world_size; rank++)
        if (all[rank] != rank)
            status = SHARP_COLL_EGROUP_ALLOC;
    if (spec->oob_colls.bcast(oob, &status, sizeof status, root) || spec->oob_colls.barrier(oob))
        return SHARP_COLL_EOOB;
    return status;
}

int sharp_coll_comm_init(struct sharp_coll_context *context, struct sharp_coll_comm_init_spec *spec,
                         struct sharp_coll_comm **result)
{
    int status = enter(context, "comm_init");
    if (status < 0)
        return status;
    if (spec->unused || context->comm.cells || spec->rank != context->spec.world_rank ||
        spec->size != context->spec.world_size)
        return INVALID;

    /* A path under /proc works from any network namespace, and leaves nothing behind. */
    char path[64] = "";
    int file = spec->rank == 0 ? memfd_create("sharp-standin", MFD_CLOEXEC) : -1;
    if (file >= 0 && ftruncate(file, file_bytes(context)) == 0)
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), file);
    void *cells = MAP_FAILED;
    status = SHARP_COLL_EOOB;
    if (context->spec.oob_colls.bcast(spec->oob_ctx, path, sizeof path, 0) == 0) {
        int mine = open(path, O_RDWR | O_CLOEXEC);
        /* If rank 0 has given up, the path may by now lead to some other file. */
        if (mine >= 0 && lseek(mine, 0, SEEK_END) == (off_t)file_bytes(context))
            cells = mmap(NULL, file_bytes(context), PROT_READ | PROT_WRITE, MAP_SHARED, mine, 0);
        if (mine >= 0)
            close(mine);
        status = agree(&context->spec, spec->oob_ctx, cells != MAP_FAILED);
    }
    if (file >= 0)
        close(file);
    if (status < 0) {
        if (cells != MAP_FAILED)
            munmap(cells, file_bytes(context));
        return status;
    }

    context->comm = (struct sharp_coll_comm){
        .context = context,
        .cells = cells,
        .oob = spec->oob_ctx,
        .allocated = context->spec.config.flags & SHARP_COLL_DISABLE_LAZY_GROUP_RESOURCE_ALLOC,
    };
    *result = &context->comm;
    return SHARP_COLL_SUCCESS;
}

void abandon_requests(struct sharp_coll_comm *comm)
{
    for (int i = 0; i < MAX_REQUESTS; i++)
        if (comm->requests[i].state != FREE)
            comm->is_abandoned = true;
}

int sharp_coll_comm_destroy(struct sharp_coll_comm *comm)
{
    int status = enter(comm->context, "comm_destroy");
    if (status < 0)
        return status;
    abandon_requests(comm);
    munmap(comm->cells, file_bytes(comm->context));
    comm->cells = NULL;
    return SHARP_COLL_SUCCESS;
}

int sharp_coll_finalize(struct sharp_coll_context *context)
{
    int status = enter(context, "finalize");
    if (status < 0)
        return status;
    if (context->comm.cells || context->regions)
        die("a context was finalized before its group or its regions");
    /* The real library may call back here, to gather statistics. */
    context->spec.oob_colls.barrier(context->spec.oob_ctx);
    stop_writing(context);
    free(context);
    return SHARP_COLL_SUCCESS;
}

const char *sharp_coll_strerror(int status)
{
    switch (status) {
    case SHARP_COLL_EDEV:
        return "the device is not given as name:port";
    case SHARP_COLL_EGROUP_ALLOC:
        return "some rank could not map the stand-in's memory";
    case SHARP_COLL_ENOMEM:
        return "out of memory";
    case SHARP_COLL_ENOT_SUPP:
        return "no such type, operator or length";
    case SHARP_COLL_EOOB:
        return "an out-of-band callback failed";
    case SHARP_COLL_EQUOTA:
        return "the job is out of quota";
    case INJECTED:
        return "the stand-in was told to fail";
    case INVALID:
        return "an argument is invalid";
    case UNREGISTERED:
        return "a buffer is not registered";
    case TOO_LONG:
        return "the message is too long";
    case TOO_MANY:
        return "too many requests are outstanding";
    default:
        return "unknown error";
    }
}
