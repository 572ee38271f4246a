/* A stand-in for libsharp_coll that reduces across the processes of one host. docs/rigs.md lists
 * its rules and faults.
 *
 * The ranks share one anonymous file, in which each has a ring of cells. Posting copies the input
 * into the next cell. Once every rank has filled that cell with the same call, each works out its
 * own result, the next time that it polls. */

#ifndef STANDIN_H
#define STANDIN_H

#include <stdatomic.h>
#include <pthread.h>
#include <stdbool.h>

#include <sharp/api/sharp_coll.h>

enum {
    MAX_REQUESTS = 4,
    MAX_BYTES = 1 << 20,
    /* A result of this length or more takes a streaming tree, if there is one. */
    STREAMING_BYTES = 16384,
    /* A rank that posts number n has finished n - MAX_REQUESTS. So all have posted that one, and
     * have finished with the cells of n - CELLS. */
    CELLS = 2 * MAX_REQUESTS,
};

enum { INJECTED = -201, INVALID = -202, UNREGISTERED = -203, TOO_LONG = -204, TOO_MANY = -205 };

enum fault_kind {
    NONE, NO_STREAMING, STUCK_STREAMING, NO_SMALL_TYPES, WRONG_SIGN, QUOTA, FAIL, WHOLE_LENGTH,
    HANG, BLOCK, LATE
};

struct fault {
    enum fault_kind kind;
    /* The call that fails or blocks, or "post" for any operation. */
    char call[32];
    unsigned long after;
};

struct call {
    enum { BARRIER, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER } kind;
    enum sharp_datatype dtype;
    enum sharp_reduce_op op;
    size_t input_bytes, output_bytes;
    bool forces_streaming;
};

struct cell {
    /* The operation's number, from 1. It is stored last. */
    _Atomic uint64_t number;
    struct call call;
    _Alignas(64) char data[MAX_BYTES];
};

struct region {
    struct sharp_coll_context *context;
    char *start;
    size_t bytes;
    bool is_on_gpu;
    /* -1 if it is known by its address. */
    int dma_buf;
    size_t dma_buf_offset;
};

struct request {
    struct sharp_coll_context *context;
    enum { FREE, PENDING, STUCK, COMPLETE } state;
    struct sharp_coll_data_desc input, output;
    /* The thread that overwrites its output, under the fault `late`. */
    pthread_t writer;
    bool has_writer;
};

struct sharp_coll_comm {
    struct sharp_coll_context *context;
    struct cell (*cells)[CELLS];
    void *oob;
    bool allocated;
    /* Its teardown has begun with a request outstanding, so nothing else may follow. */
    bool is_abandoned;
    uint64_t posted, completed;
    struct request requests[MAX_REQUESTS];
};

/* It has at most one group. */
struct sharp_coll_context {
    struct sharp_coll_init_spec spec;
    bool streaming;
    _Atomic bool is_finalizing;
    struct fault fault;
    /* The operations asked for so far, refused ones included. */
    uint64_t started;
    struct sharp_coll_comm comm;
    size_t regions;
    /* Where an input is compared, and a result is made. */
    uint64_t copy[MAX_BYTES / sizeof(uint64_t)];
};

#pragma GCC visibility push(hidden)

/* faults.c */
struct fault read_fault(uint64_t job, int rank);
bool suffers(const struct sharp_coll_context *, enum fault_kind);
/* Begins the named call: blocks, or gives an error, if the fault says so. */
int enter(const struct sharp_coll_context *, const char *call);
void keep_writing(struct request *);
void stop_writing(struct sharp_coll_context *);
_Noreturn void block(void);
/* For a mistake that the caller would not hear of through a status. */
_Noreturn void die(const char *why);

/* group.c */
void abandon_requests(struct sharp_coll_comm *);
uint64_t offered_dtypes(const struct sharp_coll_context *);

/* memory.c */
int check_buffer(const struct sharp_coll_context *, const struct sharp_coll_data_desc *,
                 size_t bytes);
/* These copy as a NIC does, also if the buffer is on a GPU. */
void read_buffer(const struct sharp_coll_data_desc *, char *to, size_t bytes);
void write_buffer(const struct sharp_coll_data_desc *, const char *from, size_t bytes);

/* reduce.c */
size_t dtype_bytes(enum sharp_datatype);
bool can_reduce(enum sharp_datatype, enum sharp_reduce_op);
void reduce(enum sharp_datatype, enum sharp_reduce_op, void *into, const void *from, size_t elems);

#pragma GCC visibility pop

#endif
