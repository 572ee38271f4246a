/* Bad arguments, the ways to make a group, and failures of a group. Runs on 3 ranks. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "check.h"

#define REFUSES(call, words) FAILS(call, ringspanInvalidArgument, words)
#define F32 ringspanFloat32
#define SUM ringspanSum
#define HOST RINGSPAN_HOST

static float data[64];

static void null_pointers(void) {
    int number;
    void *pointer;
    ringspanComm_t other;
    ringspanUniqueId id = {{0}};
    size_t counts[] = {1, 1, 1};
    const char *null = "null pointer";
    REFUSES(ringspanGetVersion(NULL), null);
    REFUSES(ringspanSetLogger(NULL, NULL), null);
    REFUSES(ringspanGetUniqueId(NULL), null);
    REFUSES(ringspanCommInitRank(NULL, 1, id, 0), null);
    REFUSES(ringspanCommInitFromEnv(NULL), null);
    REFUSES(ringspanCommCount(NULL, &number), null);
    REFUSES(ringspanCommUserRank(comm, NULL), null);
    REFUSES(ringspanCommLocalRank(comm, NULL), null);
    REFUSES(ringspanCommSetTimeout(NULL, 1), null);
    REFUSES(ringspanCommSetIdleHook(comm, 1, NULL, NULL), null);
    REFUSES(ringspanCommSplit(NULL, 0, 0, &other), null);
    REFUSES(ringspanCommSplit(comm, 0, 0, NULL), null);
    REFUSES(ringspanCommShrink(comm, NULL), null);
    REFUSES(ringspanCommOldRanks(comm, NULL), null);
    REFUSES(ringspanCommAbort(NULL), null);
    OK(ringspanCommDestroy(NULL));
    REFUSES(ringspanMemAlloc(NULL, &pointer, 1), null);
    REFUSES(ringspanMemAlloc(comm, NULL, 1), null);
    OK(ringspanMemFree(NULL));
    REFUSES(ringspanCommRegister(comm, NULL, 1, &pointer), "not a range of memory");
    REFUSES(ringspanCommRegister(comm, data, 1, NULL), null);
    OK(ringspanCommDeregister(comm, NULL));
    REFUSES(ringspanCommDeregister(comm, comm), "no live registration");
    REFUSES(ringspanBarrier(NULL), null);
    REFUSES(ringspanAllReduce(data, data, 1, F32, SUM, NULL, HOST), null);
    REFUSES(ringspanAllReduce(NULL, data, 1, F32, SUM, comm, HOST), null);
    REFUSES(ringspanAllGather(data, NULL, 1, F32, comm, HOST), null);
    REFUSES(ringspanAllGatherv(data, data + 8, NULL, F32, comm, HOST), "recvcounts is a null");
    REFUSES(ringspanAlltoAllv(data, NULL, data + 8, counts, F32, comm, HOST), "sendcounts is a null");
    REFUSES(ringspanSend(NULL, 1, F32, (rank + 1) % size, comm, HOST), null);
}

static void bad_values(void) {
    ringspanComm_t other;
    ringspanUniqueId id;
    size_t huge[] = {SIZE_MAX, 2, 2};
    void *odd = (char *)data + 1;
    REFUSES(ringspanAllReduce(data, data, 1, 77, SUM, comm, HOST), "77 is no ringspanDataType_t");
    REFUSES(ringspanAllReduce(data, data, 1, F32, -3, comm, HOST), "-3 is no ringspanRedOp_t");
    REFUSES(ringspanAllReduce(data, data, 1, F32, ringspanBitOr, comm, HOST), "f32 has no operator");
    REFUSES(ringspanAllReduce(odd, odd, 1, F32, SUM, comm, HOST), "not aligned");
    REFUSES(ringspanAllReduce(data, data, SIZE_MAX / 4, F32, SUM, comm, HOST), "more than memory");
    REFUSES(ringspanAlltoAll(data, data, SIZE_MAX / 3 + 1, F32, comm, HOST), "more than memory");
    REFUSES(ringspanAllGatherv(data, data, huge, F32, comm, HOST), "more than memory");
    REFUSES(ringspanBroadcast(data, data, 1, F32, -1, comm, HOST), "the root is -1");
    REFUSES(ringspanBroadcast(data, data, 1, F32, 3, comm, HOST), "the root is 3");
    REFUSES(ringspanCommSetTimeout(comm, NAN), "must be above 0");
    REFUSES(ringspanCommSplit(comm, -2, 0, &other), "is -2");
    REFUSES(ringspanMemFree(data), "not from ringspanMemAlloc");
    memset(&id, 0xff, sizeof id);
    REFUSES(ringspanCommInitRank(&other, 2, id, 1), "the id is not");
    REFUSES(ringspanCommInitRank(&other, 2, id, 2), "has no rank 2");
    CHECK(other == NULL && strcmp(ringspanGetErrorString(-5), "unknown result code") == 0);
    CHECK(strcmp(ringspanGetErrorString(ringspanTimeout), "timeout") == 0);
}

static void overlaps(void) {
    size_t counts[] = {2, 3, 4};
    float *other_shard = data + (rank + 1) % size * 4;
    const char *overlaps = "overlaps the output";
    REFUSES(ringspanAllReduce(data, data + 1, 4, F32, SUM, comm, HOST), overlaps);
    REFUSES(ringspanAllReduce(data + 3, data, 4, F32, SUM, comm, HOST), overlaps);
    REFUSES(ringspanAllGather(other_shard, data, 4, F32, comm, HOST), overlaps);
    REFUSES(ringspanReduceScatter(data, other_shard, 4, F32, SUM, comm, HOST), overlaps);
    REFUSES(ringspanAllGatherv(data + 1, data, counts, F32, comm, HOST), overlaps);
    REFUSES(ringspanReduceScatterv(data, data + 1, counts, F32, SUM, comm, HOST), overlaps);
    REFUSES(ringspanAlltoAll(data, data + 4, 4, F32, comm, HOST), overlaps);
    REFUSES(ringspanSendRecv(data, 4, rank, data + 2, 4, rank, F32, comm, HOST), overlaps);
    /* Neighbours do not overlap, and no mistake that all ranks shared has harmed the group. */
    OK(ringspanAllReduce(data, data + 4, 4, F32, SUM, comm, HOST));
}

/* A group from an id, in which the ranks are in reverse. */
static ringspanComm_t reversed(void) {
    ringspanUniqueId id;
    ringspanComm_t group, again;
    int place;
    if (rank == size - 1) OK(ringspanGetUniqueId(&id));
    OK(ringspanBroadcast(&id, &id, sizeof id, ringspanUint8, size - 1, comm, HOST));
    OK(ringspanCommInitRank(&group, size, id, size - 1 - rank));
    OK(ringspanCommUserRank(group, &place));
    CHECK(place == size - 1 - rank);
    REFUSES(ringspanCommInitRank(&again, size, id, 0), "not yet used");
    return group;
}

static void split(void) {
    ringspanComm_t group;
    int place;
    OK(ringspanCommSplit(comm, rank == 1 ? RINGSPAN_SPLIT_NOCOLOR : 5, -rank, &group));
    CHECK((group == NULL) == (rank == 1));
    if (group == NULL) return;
    OK(ringspanCommUserRank(group, &place));
    CHECK(place == (rank == 0));
    OK(ringspanCommDestroy(group));
}

/* The rank that is refused must not pair its next call with the one that the others are in. */
static void one_rank_is_refused(void) {
    ringspanComm_t group = reversed();
    if (rank == 0) REFUSES(ringspanAllReduce(NULL, data, 4, F32, SUM, group, HOST), "null pointer");
    ringspanResult_t result = ringspanAllReduce(data, data, 4, F32, SUM, group, HOST);
    FAILS(result, ringspanInvalidUsage, "refused its arguments");
    CHECK(strstr(ringspanGetLastError(), "rank 2") && strstr(ringspanGetLastError(), "null pointer"));
    OK(ringspanBarrier(comm));
    OK(ringspanCommDestroy(group));
}

static void ranks_disagree(void) {
    ringspanComm_t group = reversed();
    FAILS(ringspanAllReduce(data, data, 4 + (rank == 1), F32, SUM, group, HOST), ringspanInvalidUsage,
          "disagree on the length");
    OK(ringspanBarrier(comm));
    OK(ringspanCommDestroy(group));
}

static atomic_int hook_calls;

static void count_call(void *counter) { ++*(atomic_int *)counter; }

/* Its 20,000 calls are far more than a wait makes before it sleeps, and than it then makes unless
 * the hook's period wakes it. */
static void *abort_when_asleep(void *group) {
    while (hook_calls < 20000) usleep(1000);
    REFUSES(ringspanBarrier(group), "in another call");
    REFUSES(ringspanCommDestroy(group), "in another call");
    OK(ringspanCommAbort(group));
    return NULL;
}

static void hook_and_abort(void) {
    ringspanComm_t group = reversed();
    if (rank == 0) {
        pthread_t thread;
        OK(ringspanCommSetIdleHook(group, 1e-6, count_call, &hook_calls));
        CHECK(pthread_create(&thread, NULL, abort_when_asleep, group) == 0);
        FAILS(ringspanBarrier(group), ringspanAborted, "rank 2");
        CHECK(pthread_join(thread, NULL) == 0);
    }
    OK(ringspanBarrier(comm));
    OK(ringspanCommDestroy(group));
}

static void keep_warning(const char *message, void *text) { snprintf(text, 200, "%s", message); }

/* A setting that has no effect on one node makes rank 0 warn. */
static void warnings(void) {
    static char text[200];
    OK(ringspanSetLogger(keep_warning, text));
    setenv("RINGSPAN_AGGREGATION", "sharp", 1);
    OK(ringspanCommDestroy(reversed()));
    unsetenv("RINGSPAN_AGGREGATION");
    CHECK(rank != size - 1 || strstr(text, "RINGSPAN_AGGREGATION has no effect"));
}

static void a_rank_is_lost(void) {
    ringspanComm_t survivors;
    int old[3] = {-1, -1, -1};
    OK(ringspanBarrier(comm));
    if (rank == 1) {
        OK(ringspanCommDestroy(comm));
        return;
    }
    FAILS(ringspanBarrier(comm), ringspanRemoteError, "rank 1");
    OK(ringspanCommShrink(comm, &survivors));
    OK(ringspanCommDestroy(comm));
    OK(ringspanCommOldRanks(survivors, old));
    CHECK(old[0] == 0 && old[1] == 2 && old[2] == -1);
    OK(ringspanBarrier(survivors));
    OK(ringspanCommDestroy(survivors));
}

int main(void) {
    int version;
    join();
    OK(ringspanGetVersion(&version));
    CHECK(size == 3 && version == RINGSPAN_VERSION_CODE);
    null_pointers();
    bad_values();
    overlaps();
    split();
    one_rank_is_refused();
    ranks_disagree();
    hook_and_abort();
    warnings();
    a_rank_is_lost();
    return 0;
}
