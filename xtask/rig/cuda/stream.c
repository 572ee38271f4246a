// Streams and events. Work runs only when an event is queried, a few steps at a time, on streams
// that the seed picks.

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "standin.h"

// A real launch blocks once the driver's queue is full, at a depth that is not documented.
enum { MAX_PENDING = 512 };

struct event { struct stream *stream; uint64_t position; int device; };

struct work {
    struct work *next;
    enum { COPY, FILL, LAUNCH, WAIT } type;
    uint64_t to, from, count;
    const struct kernel *kernel;
    struct argument argument;
    struct event event;
};

// Never freed, since events and waits refer to it. Only those with work are in the `busy` list.
struct stream {
    struct stream *next;
    struct work *first, *last;
    uint64_t queued, done;
    int device;
    bool destroyed, has_priority;
    enum { LIVE, CAPTURING, SPOILED } capture;
};

static struct stream *busy, defaults[MAX_DEVICES];

// One capture at a time is modelled, in the global mode, and it holds no work.
enum { GLOBAL, THREAD_LOCAL, RELAXED };
static struct stream *capturing;
static _Thread_local int capture_mode = GLOBAL;

static bool has_happened(const struct event *event) {
    return !event->stream || event->stream->done >= event->position;
}

static void run(const struct work *work, int device) {
    find_orphans();
    if (work->type == LAUNCH) run_kernel(work->kernel, device, work->count, work->argument);
    if (work->type != COPY && work->type != FILL) return;
    struct allocation *to = find(work->to, work->count);
    struct allocation *from = work->type == COPY ? find(work->from, work->count) : to;
    if (!to || !from) {
        values.fault = misuse(ILLEGAL_ADDRESS, "queued work on memory that is gone");
    } else if (work->type == FILL) {
        memset(to->data + (work->to - to->base), (int)work->from, work->count);
    } else {
        check_readable(device, from);
        const char *source = from->data + (work->from - from->base);
        memcpy(to->data + (work->to - to->base), source, work->count);
        if (to->kind == PINNED) values.to_host_bytes += (int64_t)work->count;
        if (from->kind == PINNED) values.from_host_bytes += (int64_t)work->count;
    }
}

// The switch `stalled` holds back the copies and kernels of streams with a priority. The library's
// streams have one and the tests' own do not, so a test can queue work that would overtake them.
static bool can_run(const struct stream *stream) {
    if (stream->first->type == WAIT) return has_happened(&stream->first->event);
    return !(values.stalled && stream->has_priority);
}

// Runs the first work of one stream that is able to, and says whether there was one.
static bool step(void) {
    struct stream **chosen = NULL;
    uint64_t able = 0;
    for (struct stream **link = &busy; *link; link = &(*link)->next)
        if (can_run(*link) && random_below(++able) == 0) chosen = link;
    if (!chosen) return false;
    struct stream *stream = *chosen;
    struct work *work = stream->first;
    if (!values.fault && !values.dry) run(work, stream->device);
    stream->done++;
    if (!(stream->first = work->next)) *chosen = stream->next;
    free(work);
    return true;
}

void wait_unless_running(void) {
    while (values.paused) {
        unlock(NULL);
        usleep(1000);
        lock();
    }
}

void synchronize_device(void) {
    values.device_syncs++;
    while (busy) {
        wait_unless_running();
        if (!step()) break;
    }
}

// The stream behind a handle, if the current context may use it. The handles 0, CU_STREAM_LEGACY and
// CU_STREAM_PER_THREAD are all the default stream, as the last two wait for each other.
static struct stream *usable(struct stream *stream) {
    if ((uintptr_t)stream <= 2) (stream = &defaults[current_device()])->device = current_device();
    return !stream->destroyed && stream->device == current_device() ? stream : NULL;
}

static int spoil_capture(const char *what) {
    capturing->capture = SPOILED;
    return misuse(STREAM_CAPTURE_UNSUPPORTED, what);
}

int check_capture(void) {
    return capturing && capture_mode == GLOBAL ? spoil_capture("an unsafe call in a capture") : 0;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    LOCK();
    if (*mode < GLOBAL || *mode > RELAXED) return misuse(INVALID_VALUE, "a capture mode");
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return 0;
}

int cuStreamBeginCapture_v2(struct stream *stream, int mode) {
    ENTER();
    if (capturing || mode != GLOBAL || usable(stream) != stream)
        return misuse(INVALID_VALUE, "a capture that is not modelled");
    (capturing = stream)->capture = CAPTURING;
    return 0;
}

int cuStreamEndCapture(struct stream *stream, void **graph) {
    ENTER();
    if (!capturing || stream != capturing) return misuse(INVALID_VALUE, "to end no capture");
    int status = stream->capture == SPOILED ? STREAM_CAPTURE_INVALIDATED : 0;
    stream->capture = LIVE;
    *graph = capturing = NULL;
    return status;
}

int cuStreamIsCapturing(struct stream *stream, int *state) {
    ENTER();
    if (!(stream = usable(stream))) return misuse(INVALID_HANDLE, "a dead or foreign stream");
    *state = (int)stream->capture;
    return 0;
}

static int enqueue(struct stream *stream, struct work work) {
    if (!(stream = usable(stream))) return misuse(INVALID_HANDLE, "a dead or foreign stream");
    if (stream->queued - stream->done >= MAX_PENDING)
        return misuse(NOT_PERMITTED, "so much work that the call could block");
    struct work *added = malloc(sizeof *added);
    if (!added) return OUT_OF_MEMORY;
    *added = work;
    if (stream->first) {
        stream->last->next = added;
    } else {
        stream->first = added;
        stream->next = busy;
        busy = stream;
    }
    stream->last = added;
    stream->queued++;
    return 0;
}

int cuStreamCreate(struct stream **stream, unsigned flags) {
    ENTER();
    if (flags != 1) return misuse(INVALID_VALUE, "a stream that waits for the default one");
    if (!(*stream = calloc(1, sizeof **stream))) return OUT_OF_MEMORY;
    (*stream)->device = current_device();
    return 0;
}

int cuStreamCreateWithPriority(struct stream **stream, unsigned flags, int priority) {
    (void)priority;
    int status = cuStreamCreate(stream, flags);
    if (!status) (*stream)->has_priority = true;
    return status;
}

int cuStreamDestroy_v2(struct stream *stream) {
    ENTER();
    if (!stream || !usable(stream)) return misuse(INVALID_HANDLE, "a dead or foreign stream");
    stream->destroyed = true;
    return 0;
}

int cuEventCreate(struct event **event, unsigned flags) {
    ENTER();
    if (flags & ~3u) return misuse(INVALID_VALUE, "an event's flags");
    if (!(*event = calloc(1, sizeof **event))) return OUT_OF_MEMORY;
    (*event)->device = current_device();
    return 0;
}

int cuEventDestroy_v2(struct event *event) {
    ENTER();
    free(event);
    return 0;
}

int cuEventRecord(struct event *event, struct stream *stream) {
    ENTER();
    if (!(stream = usable(stream)) || stream->device != event->device)
        return misuse(INVALID_HANDLE, "an event and a stream of different contexts");
    if (stream == capturing) return spoil_capture("an event in a graph, which never happens");
    values.events++;
    event->stream = stream;
    event->position = stream->queued;
    return 0;
}

int cuEventQuery(struct event *event) {
    ENTER_OUTSIDE_CAPTURE();
    for (uint64_t steps = values.paused ? 0 : random_below(3); steps; steps--) step();
    return values.fault ? (int)values.fault : has_happened(event) ? 0 : NOT_READY;
}

int cuStreamWaitEvent(struct stream *stream, struct event *event, unsigned flags) {
    ENTER();
    if (flags) return misuse(INVALID_VALUE, "a wait's flags");
    if (values.drop_waits) return 0;
    return enqueue(stream, (struct work){.type = WAIT, .event = *event});
}

int cuMemcpyAsync(uint64_t to, uint64_t from, size_t bytes, struct stream *stream) {
    ENTER();
    if (!find(to, bytes) || !find(from, bytes) || to - from < bytes || from - to < bytes)
        return misuse(INVALID_VALUE, "a copy of pageable, unmapped or overlapping memory");
    if (find(to, bytes)->kind == PINNED && find(from, bytes)->kind == PINNED)
        return misuse(NOT_PERMITTED, "a copy within the host, which blocks");
    values.copies++;
    return enqueue(stream, (struct work){.type = COPY, .to = to, .from = from, .count = bytes});
}

int cuMemsetD8Async(uint64_t to, unsigned char value, size_t bytes, struct stream *stream) {
    ENTER();
    if (!find(to, bytes)) return misuse(INVALID_VALUE, "to fill unmapped memory");
    return enqueue(stream, (struct work){.type = FILL, .to = to, .from = value, .count = bytes});
}

int cuLaunchKernel(struct kernel *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   struct stream *stream, void **arguments, void **extra) {
    ENTER();
    if (!grid_x || grid_x > INT32_MAX || !block_x || block_x > 256 || grid_y != 1 || grid_z != 1 ||
        block_y != 1 || block_z != 1 || shared_bytes || extra)
        return misuse(INVALID_VALUE, "a launch's shape");
    struct work work = {.type = LAUNCH, .kernel = kernel, .count = (uint64_t)grid_x * block_x};
    memcpy(&work.argument, arguments[0], kernel->argument_bytes);
    values.launches++;
    return enqueue(stream, work);
}
