// Settings, devices, contexts and modules.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

struct values values;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool initialised;
static struct context { bool retained, peers[MAX_DEVICES]; } contexts[MAX_DEVICES];
static _Thread_local struct context *stack[16];
static _Thread_local int depth;

int lock(void) { return pthread_mutex_lock(&mutex); }

void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&mutex);
}

// Gives each value its default, or that of the environment variable STANDIN_CUDA_<name>.
__attribute__((constructor)) void standin_reset(void) {
    LOCK();
    const char *text;
#define X(name, initial) \
    values.name = (text = getenv("STANDIN_CUDA_" #name)) ? atoll(text) : initial;
    VALUES(X)
#undef X
    for (int i = 0; i < MAX_DEVICES; i++) memset(contexts[i].peers, 0, sizeof contexts[i].peers);
}

static int64_t *value_named(const char *wanted) {
#define X(name, initial) if (!strcmp(wanted, #name)) return &values.name;
    VALUES(X)
#undef X
    fprintf(stderr, "stand-in libcuda: there is no value named %s\n", wanted);
    abort();
}

void standin_set(const char *name, int64_t value) {
    LOCK();
    *value_named(name) = value;
}

int64_t standin_get(const char *name) {
    LOCK();
    return *value_named(name);
}

int misuse(int status, const char *what) {
    fprintf(stderr, "stand-in libcuda: refused %s\n", what);
    values.misuses++;
    return status;
}

uint64_t random_below(uint64_t bound) {
    uint64_t state = (uint64_t)values.seed * 6364136223846793005u + 1442695040888963407u;
    values.seed = (int64_t)state;
    return (state >> 33) % bound;
}

int check_context(void) {
    values.calls++;
    return depth ? (int)values.fault : misuse(INVALID_CONTEXT, "a call with no current context");
}

int current_device(void) { return (int)(stack[depth - 1] - contexts); }

bool can_access(int device, const struct allocation *allocation) {
    if (allocation->kind == PINNED || allocation->kind == MANAGED) return true;
    return allocation->device == device ||
           (allocation->kind == ORDINARY && contexts[device].peers[allocation->device]);
}

static int check_device(int device) {
    if (!initialised) return misuse(NOT_INITIALIZED, "a call before cuInit");
    return device >= 0 && device < values.devices && device < MAX_DEVICES ? 0 : INVALID_DEVICE;
}

int cuInit(unsigned flags) {
    LOCK();
    if (flags) return misuse(INVALID_VALUE, "flags for cuInit");
    initialised = values.devices > 0;
    return initialised ? 0 : NO_DEVICE;
}

int cuGetErrorName(int status, const char **name) {
#define X(known, code) if (status == code) return *name = "CUDA_ERROR_" #known, 0;
    STATUSES(X)
#undef X
    *name = NULL;
    return INVALID_VALUE;
}

int cuDriverGetVersion(int *version) {
    LOCK();
    *version = (int)values.version;
    return 0;
}

int cuDeviceGetCount(int *count) {
    LOCK();
    *count = (int)values.devices;
    return check_device(0);
}

int cuDeviceGet(int *device, int ordinal) {
    LOCK();
    *device = ordinal;
    return check_device(ordinal);
}

int cuDeviceGetPCIBusId(char *text, int length, int device) {
    LOCK();
    snprintf(text, (size_t)length, "0000:%02X:00.0", 0x3b + device);
    return check_device(device);
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    LOCK();
    switch (attribute) {
    case 75: *value = (int)values.major; break;
    case 116: *value = (int)values.gpudirect_rdma; break;
    case 117: *value = values.flush ? 3 : 2; break;  // Bit 1 is for stream memory operations.
    case 118: *value = (int)values.ordering; break;
    case 124: *value = (int)values.dma_buf; break;
    default: return misuse(INVALID_VALUE, "a device attribute that is not modelled");
    }
    return check_device(device);
}

int cuDevicePrimaryCtxRetain(struct context **context, int device) {
    LOCK();
    int status = check_device(device);
    if (!status) (*context = &contexts[device])->retained = true;
    return status;
}

int cuCtxPushCurrent_v2(struct context *context) {
    LOCK();
    if (!context || !context->retained || depth == 16) return misuse(INVALID_CONTEXT, "a push");
    stack[depth++] = context;
    return 0;
}

int cuCtxPopCurrent_v2(struct context **context) {
    LOCK();
    if (!depth) return misuse(INVALID_CONTEXT, "a pop with no current context");
    *context = stack[--depth];
    return 0;
}

int cuCtxGetCurrent(struct context **context) {
    *context = depth ? stack[depth - 1] : NULL;
    return 0;
}

int cuCtxGetDevice(int *device) {
    if (!depth) return INVALID_CONTEXT;
    *device = current_device();
    return 0;
}

int cuCtxEnablePeerAccess(struct context *peer, unsigned flags) {
    ENTER();
    if (flags || peer == stack[depth - 1]) return misuse(INVALID_VALUE, "peer access to oneself");
    if (!values.peer_access) return PEER_ACCESS_UNSUPPORTED;
    bool *enabled = &stack[depth - 1]->peers[peer - contexts];
    if (*enabled) return PEER_ACCESS_ALREADY_ENABLED;
    *enabled = true;
    return 0;
}

int cuModuleLoadData(char **module, const char *ptx) {
    ENTER();
    synchronize_device();
    return (*module = strdup(ptx)) ? 0 : OUT_OF_MEMORY;
}

// A kernel must be in the PTX, though it is the host's build of it that runs.
int cuModuleGetFunction(void **function, const char *module, const char *name) {
    ENTER();
    char entry[128];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    *function = kernel_named(name);
    return *function && strstr(module, entry) ? 0 : NOT_FOUND;
}
