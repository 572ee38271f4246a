/* Tells a GPU's memory from the host's, and copies between the two, through the CUDA driver.
 *
 * The driver is loaded but never initialised here. Until the program has done that, it has no GPU
 * memory, and the driver answers at once with an error.
 */
#include <pthread.h>

#include "shim.h"

/* The driver's functions and constants that this needs. */
#define FUNCTIONS(X)                                                         \
    X(cuPointerGetAttributes, (unsigned, const int *, void **, uint64_t))    \
    X(cuDevicePrimaryCtxRetain, (void **, int))                              \
    X(cuCtxPushCurrent_v2, (void *))                                         \
    X(cuCtxPopCurrent_v2, (void **))                                         \
    X(cuStreamCreate, (void **, unsigned))                                   \
    X(cuEventCreate, (void **, unsigned))                                    \
    X(cuEventRecord, (void *, void *))                                       \
    X(cuEventQuery, (void *))                                                \
    X(cuMemHostAlloc, (char **, size_t, unsigned))                           \
    X(cuMemcpyAsync, (void *, const void *, size_t, void *))
enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9 };
enum { ON_A_DEVICE = 2, NON_BLOCKING = 1, NO_TIMING = 2, NOT_READY = 600 };

#define DECLARE(name, parameters) static int(*name) parameters;
FUNCTIONS(DECLARE)
static bool has_driver, has_amd_driver;

enum { MOST_GPUS = 64, BOUNCE_BYTES = 2 << 20 };

/* What is made on first use of a GPU, and kept. Copies pass through the pinned `bounce` buffer. */
typedef struct {
    void *context, *stream, *event;
    char *bounce;
} gpu_t;
static gpu_t gpus[MOST_GPUS];
static pthread_mutex_t gpus_lock = PTHREAD_MUTEX_INITIALIZER;

void find_gpu_drivers(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
#define AND_LOAD(name, parameters) &&(name = dlsym(driver, #name))
    has_driver = driver FUNCTIONS(AND_LOAD);
    has_amd_driver = may_have_amd_gpu();
}

/* Managed memory counts as the host's, since the CPU can use it. */
int gpu_holding(uintptr_t address) {
    if (has_amd_driver && is_on_amd_gpu(address)) return AMD_GPU;
    static const int names[] = {MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL};
    int type = 0, is_managed = 0, gpu = HOST;
    if (!has_driver || cuPointerGetAttributes(3, names, (void *[]){&type, &is_managed, &gpu}, address))
        return HOST;
    return type == ON_A_DEVICE && !is_managed ? gpu : HOST;
}

static void leave(void) {
    void *context;
    cuCtxPopCurrent_v2(&context);
    pthread_mutex_unlock(&gpus_lock);
}

/* Takes the lock and makes a GPU current until `leave`, unless it gives NULL. */
static const gpu_t *enter(int number) {
    if (number >= MOST_GPUS) return NULL;
    gpu_t *gpu = &gpus[number];
    pthread_mutex_lock(&gpus_lock);
    if ((!gpu->context && cuDevicePrimaryCtxRetain(&gpu->context, number)) ||
        cuCtxPushCurrent_v2(gpu->context)) {
        pthread_mutex_unlock(&gpus_lock);
        return NULL;
    }
    if ((!gpu->stream && cuStreamCreate(&gpu->stream, NON_BLOCKING)) ||
        (!gpu->event && cuEventCreate(&gpu->event, NO_TIMING)) ||
        (!gpu->bounce && cuMemHostAlloc(&gpu->bounce, BOUNCE_BYTES, 0))) {
        leave();
        return NULL;
    }
    return gpu;
}

void *stream_of(int number) {
    const gpu_t *gpu = enter(number);
    if (gpu == NULL) return NULL;
    leave();
    return gpu->stream;
}

/* As in MPI, the wait ends only when the copy does, or the driver reports a failure. */
static bool copy_and_wait(const gpu_t *gpu, void *to, const void *from, size_t bytes) {
    if (cuMemcpyAsync(to, from, bytes, gpu->stream) || cuEventRecord(gpu->event, gpu->stream))
        return false;
    int status;
    while ((status = cuEventQuery(gpu->event)) == NOT_READY) continue;
    return status == 0;
}

bool copy_with_gpu(int number, void *on_gpu, void *on_host, size_t bytes, bool to_host) {
    const gpu_t *gpu = enter(number);
    if (gpu == NULL) return false;
    bool is_right = true;
    for (size_t done = 0; is_right && done < bytes; done += BOUNCE_BYTES) {
        size_t chunk = bytes - done < BOUNCE_BYTES ? bytes - done : BOUNCE_BYTES;
        char *there = (char *)on_gpu + done, *here = (char *)on_host + done;
        if (to_host) {
            is_right = copy_and_wait(gpu, gpu->bounce, there, chunk);
            memcpy(here, gpu->bounce, chunk);
        } else {
            is_right = copy_and_wait(gpu, there, memcpy(gpu->bounce, here, chunk), chunk);
        }
    }
    leave();
    return is_right;
}
