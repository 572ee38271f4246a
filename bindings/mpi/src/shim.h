/* A library for LD_PRELOAD that serves an MPI program's collectives with Ringspan.
 *
 * The ranks of a call must all serve it or all leave it to MPI. So a valid call is declined only for
 * what MPI requires to be the same on every rank (the communicator, the length in bytes, and a
 * reduction's operator), or after a vote in an earlier call or at its start. Where a buffer lies and how
 * its type lays it out are known to one rank alone, so they decide only whether that rank works on a copy.
 */
#ifndef RINGSPAN_MPI_SHIM_H
#define RINGSPAN_MPI_SHIM_H

#include <dlfcn.h>
#include <mpi.h>
#include <ringspan.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* In place of an MPI error code: the call is left to MPI. So is one with an argument that no MPI
 * can act on, such as a negative count, since that fails before it reaches another rank. */
enum { DECLINED = -1 };

/* The function that `find` gives for a name. It is looked up on first use, since another library's
 * constructor may call MPI before ours has run. */
#define LOOKED_UP(name, find)                                             \
    ({                                                                    \
        static void *_Atomic known;                                       \
        void *found = atomic_load_explicit(&known, memory_order_relaxed); \
        (__typeof__(&name))(found ? found : (known = (find)));            \
    })

/* MPI's own function, for a PMPI_ name that this library also defines. */
#define REAL(name) LOOKED_UP(name, dlsym(RTLD_NEXT, #name))

/* An array of counts or displacements, which are 32 or 64 bits wide. */
typedef struct {
    const void *start;
    size_t width;
} list_t;
#define LIST(array) ((list_t){array, sizeof *(array)})

static inline int64_t list_at(list_t list, int index) {
    if (list.width == sizeof(int)) return ((const int *)list.start)[index];
    int64_t wide;
    memcpy(&wide, (const char *)list.start + (size_t)index * sizeof wide, sizeof wide);
    return wide;
}

/* session.c: the time from MPI_Init to MPI_Finalize. */

/* A communicator of this process alone, on which the program sends nothing. Outside that time it is
 * MPI_COMM_NULL, though a program that uses MPI's sessions may still make calls. */
extern MPI_Comm private_self;
/* This MPI takes the same buffer for the input and the output of a one-element allreduce. */
extern bool mpi_allows_aliasing;

void start_session(void);
void advance_mpi(void *unused);
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));

typedef enum {
    ALLREDUCE,
    REDUCE,
    REDUCE_SCATTER_BLOCK,
    REDUCE_SCATTER,
    ALLGATHER,
    ALLGATHERV,
    ALLTOALL,
    ALLTOALLV,
    BCAST,
    GATHER,
    SCATTER,
    BARRIER,
    COLLECTIVES
} collective_t;
extern const char *const collective_names[COLLECTIVES];

/* Counts a call, and says whether it was served. */
bool tally(collective_t collective, int code);

/* gpu.c: memory that the CPU cannot touch. */

/* In place of an NVIDIA GPU's number. No call runs on an AMD GPU, and only MPI copies its memory. */
enum { HOST = -1, AMD_GPU = -2 };

void find_gpu_drivers(void);
int gpu_holding(uintptr_t address);
/* A stream that waits for no other, or NULL if the driver fails. */
void *stream_of(int gpu);
/* Copies to or from an NVIDIA GPU, and says whether that worked. */
bool copy_with_gpu(int gpu, void *on_gpu, void *on_host, size_t bytes, bool to_host);

/* rocm.c: AMD's GPUs. */

bool may_have_amd_gpu(void);
bool is_on_amd_gpu(uintptr_t address);

/* group.c: the Ringspan communicator behind an MPI one. */

/* Host memory that is kept from call to call, since touching new pages costs more than a copy. */
typedef struct {
    char *start;
    size_t bytes;
} stage_t;

typedef struct {
    MPI_Comm mpi;
    int rank, size;
    bool is_left_to_mpi;
    /* NULL until the communicator has been used enough to pay for one. */
    ringspanComm_t comm;
    /* The calls that could be served so far, and this rank's bytes in those that were not. */
    int64_t calls, forwarded_bytes;
    /* The uneven all-to-alls so far, this rank's bytes in the latest, and whether those before were short. */
    int64_t exchanges, exchanged_bytes;
    bool has_short_exchanges;
    /* For the copies of a call's input and output. */
    stage_t stages[2];
    /* The GPU that `comm` keeps to, once it has used one. */
    int gpu;
    /* Room for four lists of lengths, each with an entry for each rank. */
    size_t counts[];
} group_t;

int open_groups(void);
void close_groups(void);
int find_group(MPI_Comm comm, group_t **group);
/* Counts a call that all ranks could serve, and succeeds if they will. This may be collective. */
int enter_group(group_t *group, size_t bytes);
/* The same for a group that has started, and so takes every call. */
void count_served_call(group_t *group);
void leave_to_mpi(group_t *group);
int raise_error(const group_t *group, int code);
/* Replaces a number with the greatest of all ranks, through MPI. */
int agree(const group_t *group, int64_t *number);
/* Frees a communicator with one of MPI's two functions for that. */
int end_communicator(int (*end)(MPI_Comm *), MPI_Comm *comm);

/* meeting.c: sets `group->comm`, and gives an MPI error code, or DECLINED on all ranks. */
int meet(group_t *group);

/* types.c: where the bytes of MPI's types lie. */

typedef enum { FLOAT, COMPLEX, SIGNED, UNSIGNED, BYTE, BOOL, TEXT } family_t;

/* A predefined type that is one number or character. */
typedef struct {
    MPI_Datatype handle;
    family_t family;
    int bytes;
} named_t;

/* Bytes of an element that lie one after another. */
typedef struct {
    uint16_t offset, bytes;
} run_t;
enum { MOST_RUNS = 8 };

typedef struct {
    MPI_Datatype handle;
    const named_t *named;
    int64_t bytes;
    /* `find_layout` sets the rest. An element's lowest byte is `first` from its address, and its
     * highest is within `span` of that. */
    int64_t lower_bound, extent, first, span;
    /* Its elements' bytes lie in order, with no gaps. */
    bool is_dense;
    /* If the type is short and has few runs: those in packed order, with offsets from `first`. */
    int run_count;
    run_t runs[MOST_RUNS];
} type_t;

void learn_types(void);
/* Sets the handle and the size. A type that is invalid, not committed or cannot be checked becomes
 * MPI_DATATYPE_NULL. */
void describe_type(MPI_Datatype handle, type_t *type);
int find_layout(type_t *type);
/* Copies `count` elements to or from their packed form on the host, and gives an MPI error code. */
int convert(const type_t *type, uintptr_t elements, int gpu, int64_t count, char *packed, bool packs);

/* buffers.c: a call's buffers as Ringspan takes them. */

/* One buffer as the program describes it. It has a part for each rank, or just one. */
typedef struct {
    const void *start;
    MPI_Datatype type;
    /* The length of every part, unless there are `counts` and `displacements`. */
    int64_t count;
    list_t counts, displacements;
} buffer_t;

/* The input or the output of a call. One that a rank does not have has no parts. */
typedef struct {
    int parts;
    /* The bytes in all parts. If they differ: those in each, and where each starts in `data`. */
    size_t bytes, *part_bytes, *part_starts;
    /* What Ringspan uses: the program's own memory or, if the side is *staged*, a packed copy on
     * the host. Its parts and any gaps between them cover `span_bytes`. */
    char *data;
    size_t span_bytes;
    bool is_staged, may_have_gaps;
    /* Where the program's memory is. */
    int gpu;
    /* These two are undefined until the side is measured. */
    buffer_t buffer;
    type_t type;
} side_t;

/* Says whether the buffer, whose type has been described, is valid. An uneven one keeps two lists in `room`. */
bool measure(side_t *side, const buffer_t *buffer, const type_t *type, int parts, size_t *room);
size_t bytes_of(const side_t *side, int part);
/* Makes one part of a side that has been located into a side of its own. */
void take_part(const side_t *whole, int part, side_t *side);

/* These give an MPI error code. `locate` finds where a side lies, and whether that needs a copy. */
int locate(side_t *side);
int stage(side_t *side, stage_t *memory);
int copy_parts(const side_t *side, bool packs);
/* Frees the memory if it has more than that many bytes. */
void trim_stage(stage_t *memory, size_t most_bytes);

/* operators.c: what MPI's operators are to Ringspan. */

typedef struct {
    ringspanDataType_t type;
    ringspanRedOp_t op;
    /* How many of Ringspan's elements make one of MPI's, and the alignment that they need. */
    size_t elems, alignment;
    /* Set if Ringspan has no such operator, and so calls MPI's. The rest is for that. */
    bool is_custom;
    MPI_Op mpi_op;
    const type_t *mpi_type;
    /* If the type has gaps: two arrays of `block` elements as it lays them out, within `scratch`. */
    char *scratch;
    uintptr_t lower, higher;
    int block;
    /* The first error that MPI has given while combining. */
    int code;
} reduction_t;

bool find_reduction(const type_t *type, MPI_Op op, reduction_t *reduction);
/* These enclose a call on an input that has been located. Both give an MPI error code. */
int open_reduction(reduction_t *reduction, const side_t *input);
int close_reduction(reduction_t *reduction);

/* call.c: runs a call, once its sides are measured. */

typedef struct call {
    collective_t collective;
    group_t *group;
    int root;
    /* The program has passed MPI_IN_PLACE, so the sides share memory. If `from` is not set, it is
     * this rank's part of `to`. */
    bool is_in_place;
    bool discards_output;
    /* In bytes, where the program gives the two separately. They should be equal. */
    size_t sent_to_self, received_from_self;
    /* NULL if the call only moves data. */
    reduction_t *reduction;
    ringspanResult_t (*issue)(const struct call *call, ringspanStream_t stream);
    side_t from, to;
} call_t;

/* Clears only what must be, since clearing it all would slow a short call down. */
static inline void begin_call(call_t *call, collective_t collective, group_t *group, int root) {
    memset(call, 0, offsetof(call_t, from));
    memset(&call->from, 0, offsetof(side_t, buffer));
    memset(&call->to, 0, offsetof(side_t, buffer));
    call->collective = collective;
    call->group = group;
    call->root = root;
}

int serve(call_t *call);

/* choice.c: which valid calls are better left to MPI. All ranks get the same answer. */

/* Whether a call with a root must be left to MPI, given what the root and any one rank exchange. */
bool is_eager(int64_t count, const type_t *type);
/* Gives MPI_SUCCESS to serve a call, DECLINED or an MPI error code. This may be collective. */
int choose(const call_t *call);

/* failure.c: each gives an MPI error code, or DECLINED for MPI to make the call afresh. */

/* Ends a call that this rank cannot make. `code` is DECLINED if MPI may be able to. */
int refuse(const call_t *call, int code, const char *why);
int fail(const call_t *call, ringspanResult_t result);

/* reduce.c and transfer.c: each gives an MPI error code, or DECLINED. They decline a negative root
 * first, since on an intercommunicator it means that the other arguments may be anything. */

int serve_reduce(collective_t collective, const void *send, const buffer_t *recv, MPI_Op op,
                 int root, MPI_Comm comm);
int serve_exchange(collective_t collective, const buffer_t *send, const buffer_t *recv,
                   MPI_Comm comm);
/* `whole` counts only at the root. */
int serve_rooted(collective_t collective, const buffer_t *shard, const buffer_t *whole, int root,
                 MPI_Comm comm);
int serve_bcast(const buffer_t *data, int root, MPI_Comm comm);
int serve_barrier(MPI_Comm comm);

#endif
