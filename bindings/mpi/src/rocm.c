/* Recognises an AMD GPU's memory, through the ROCm runtime that the program has loaded.
 *
 * This asks the HSA runtime, on which HIP and OpenMP offloading both run. A query of HIP itself would
 * initialise it, perhaps before the program has chosen its GPU, and overwrite its last error.
 * The runtime is never loaded here, since a program may bring its own copy, and do so after MPI_Init.
 */
#include <link.h>
#include <stdlib.h>
#include <unistd.h>

#include "shim.h"

/* The start of hsa_amd_pointer_info_t, which only ever grows, and the constants that this needs. */
typedef struct {
    uint32_t size, type;
    void *agent_address, *host_address;
    size_t bytes;
    void *user_data;
    uint64_t owner;
} pointer_info_t;
enum { UNKNOWN_MEMORY = 0, ALLOCATED_MEMORY = 1, LOCKED_MEMORY = 2, AGENT_DEVICE = 17, CPU_DEVICE = 0 };

typedef struct {
    int (*pointer_info)(const void *, pointer_info_t *, void *(*)(size_t), uint32_t *, uint64_t **);
    int (*agent_info)(uint64_t, int, void *);
} runtime_t;

/* A process may have several copies, such as MPI's and one from a Python package. */
enum { MOST_RUNTIMES = 4 };

/* Each thread keeps its own list, and so needs no lock. */
static _Thread_local struct {
    /* How many libraries the process had ever loaded when the list was made. */
    unsigned long long loads;
    int count;
    runtime_t runtimes[MOST_RUNTIMES];
} loaded;

typedef struct {
    int count;
    char *paths[MOST_RUNTIMES];
} paths_t;

/* The driver's device on Linux, and under WSL. */
bool may_have_amd_gpu(void) { return access("/dev/kfd", F_OK) == 0 || access("/dev/dxg", F_OK) == 0; }

static int count_loads(struct dl_phdr_info *library, size_t size, void *loads) {
    (void)size;
    *(unsigned long long *)loads = library->dlpi_adds;
    return 1;
}

static int note_path(struct dl_phdr_info *library, size_t size, void *context) {
    (void)size;
    paths_t *found = context;
    if (strstr(library->dlpi_name, "libhsa-runtime64")) found->paths[found->count++] = strdup(library->dlpi_name);
    return found->count == MOST_RUNTIMES;
}

/* The libraries are opened after the walk, which holds a lock of the loader's. They are never closed. */
static void find_runtimes(void) {
    paths_t found = {0};
    dl_iterate_phdr(note_path, &found);
    loaded.count = 0;
    for (int i = 0; i < found.count; i++) {
        void *library = found.paths[i] ? dlopen(found.paths[i], RTLD_LAZY | RTLD_NOLOAD) : NULL;
        free(found.paths[i]);
        if (library == NULL) continue;
        runtime_t runtime = {dlsym(library, "hsa_amd_pointer_info"), dlsym(library, "hsa_agent_get_info")};
        if (runtime.pointer_info && runtime.agent_info) loaded.runtimes[loaded.count++] = runtime;
    }
}

/* A runtime that is not initialised gives an error. Memory that it knows counts as a GPU's unless it is
 * surely the host's, since a needless copy does no harm. */
static bool has_on_gpu(const runtime_t *runtime, uintptr_t address) {
    pointer_info_t info = {.size = sizeof info};
    if (runtime->pointer_info((void *)address, &info, NULL, NULL, NULL) != 0) return false;
    if (info.type == UNKNOWN_MEMORY || info.type == LOCKED_MEMORY) return false;
    int device;
    return info.type != ALLOCATED_MEMORY || runtime->agent_info(info.owner, AGENT_DEVICE, &device) != 0 ||
           device != CPU_DEVICE;
}

bool is_on_amd_gpu(uintptr_t address) {
    unsigned long long loads = 0;
    dl_iterate_phdr(count_loads, &loads);
    if (loads != loaded.loads) {
        loaded.loads = loads;
        find_runtimes();
    }
    for (int i = 0; i < loaded.count; i++)
        if (has_on_gpu(&loaded.runtimes[i], address)) return true;
    return false;
}
