// The real kernels' source, compiled for the host. Threads run one by one, and each access is
// checked for its bounds and its alignment.

#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

static uint64_t this_thread, all_threads;
static int this_device;

static void *translate(uint64_t address, size_t bytes, bool writes) {
    static _Alignas(16) char nowhere[16];
    struct allocation *a = find(address, bytes);
    int status = !a || !can_access(this_device, a) ? ILLEGAL_ADDRESS
                 : address % bytes                 ? MISALIGNED_ADDRESS
                                                   : 0;
    if (status) {
        if (!values.fault) values.fault = misuse(status, "a kernel's access");
        return nowhere;
    }
    check_readable(this_device, a);
    values.vector_accesses += bytes == 16;
    if (a->kind == PINNED) *(writes ? &values.to_host_bytes : &values.from_host_bytes) += bytes;
    return a->data + (address - a->base);
}

#define INLINE static inline __attribute__((unused))
#define ENTRY
#define SHARED_ARGUMENT const
#define UNROLLED
#define ROLLED
#define THREAD this_thread
#define THREADS all_threads
#define SOURCE(type, address) (*(const type *)translate(address, sizeof(type), false))
#define TARGET(type, address) (*(type *)translate(address, sizeof(type), true))
#define get_vector(address) SOURCE(Vector, address)
#define put_vector(address, value) (TARGET(Vector, address) = (value))

static float widen_f16(uint16_t bits) {
    int exponent = bits >> 10 & 31, digits = bits & 1023;
    float size = exponent == 31 ? (digits ? NAN : INFINITY)
                 : exponent     ? ldexpf((float)(1024 + digits), exponent - 25)
                                : ldexpf((float)digits, -24);
    return bits >> 15 ? -size : size;
}

// Like the GPU's instruction, it gives a NaN that is not the canonical one.
static uint16_t narrow_f16(float value) {
    if (isnan(value)) return 0x7fff;
    float size = fabsf(value);
    int sign = signbit(value) ? 0x8000 : 0;
    if (size >= 65520.0f) return (uint16_t)(sign | 0x7c00);
    int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
    return (uint16_t)(sign | (((exponent + 14) << 10) + (int)rintf(ldexpf(size, 10 - exponent))));
}

#include "../../../gdr/kernels/reduce.cu"

union job { Job pair; JointJob joint; Moves moves; };
_Static_assert(sizeof(union job) == sizeof(struct argument), "a launch copies the whole argument");

struct kernel *kernel_named(const char *name) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void *entry = self ? dlsym(self, name) : NULL;
    struct kernel *kernel = entry ? malloc(sizeof *kernel) : NULL;
    if (!kernel) return NULL;
    kernel->entry = entry;
    kernel->argument_bytes = !strcmp(name, "copy_all")      ? sizeof(Moves)
                             : !strncmp(name, "joint_", 6) ? sizeof(JointJob)
                                                           : sizeof(Job);
    return kernel;
}

void run_kernel(const struct kernel *kernel, int device, uint64_t threads, struct argument argument) {
    union job job;
    memcpy(&job, &argument, sizeof job);
    this_device = device;
    all_threads = threads;
    uint64_t first = random_below(threads);
    for (uint64_t i = 0; i < threads && !values.fault; i++) {
        this_thread = (first + i) % threads;
        switch (kernel->argument_bytes) {
        case sizeof(Moves): ((void (*)(Moves))kernel->entry)(job.moves); break;
        case sizeof(JointJob): ((void (*)(JointJob))kernel->entry)(job.joint); break;
        default: ((void (*)(Job))kernel->entry)(job.pair);
        }
    }
}
