/* A stand-in for libhsa-runtime64.so.1, with the two queries that the preload makes.
 *
 * With -DREAL_HEADERS it takes its types and constants from ROCm's headers, which checks the preload's.
 */
#include <stddef.h>
#include <stdint.h>

#include "standin.h"

#ifdef REAL_HEADERS
#include <hsa/hsa_ext_amd.h>
_Static_assert((int)ALLOCATED == HSA_EXT_POINTER_TYPE_HSA && (int)LOCKED == HSA_EXT_POINTER_TYPE_LOCKED &&
                   (int)UNKNOWN == HSA_EXT_POINTER_TYPE_UNKNOWN &&
                   (int)FROM_ANOTHER_PROCESS == HSA_EXT_POINTER_TYPE_IPC &&
                   (int)CPU == HSA_DEVICE_TYPE_CPU && (int)GPU == HSA_DEVICE_TYPE_GPU,
               "standin.h differs from ROCm");
#else
typedef enum {
    HSA_STATUS_SUCCESS = 0,
    HSA_STATUS_ERROR_INVALID_ARGUMENT = 0x1001,
    HSA_STATUS_ERROR_NOT_INITIALIZED = 0x100B,
} hsa_status_t;
typedef enum { HSA_AGENT_INFO_DEVICE = 17 } hsa_agent_info_t;
typedef struct {
    uint64_t handle;
} hsa_agent_t;
typedef struct {
    uint32_t size, type;
    void *agentBaseAddress, *hostBaseAddress;
    size_t sizeInBytes;
    void *userData;
    hsa_agent_t agentOwner;
} hsa_amd_pointer_info_t;
#endif

/* An agent's handle is this plus its kind of device. */
enum { FIRST_AGENT = 1000 };
static struct {
    uintptr_t start;
    size_t bytes;
    int type, owner;
} memory;

void standin_describe(void *start, size_t bytes, int type, int owner) {
    memory.start = (uintptr_t)start;
    memory.bytes = bytes;
    memory.type = type;
    memory.owner = owner;
}

hsa_status_t hsa_amd_pointer_info(const void *pointer, hsa_amd_pointer_info_t *info, void *(*allocate)(size_t),
                                  uint32_t *agent_count, hsa_agent_t **agents) {
    (void)allocate, (void)agent_count, (void)agents;
    if (memory.start == 0) return HSA_STATUS_ERROR_NOT_INITIALIZED;
    if (pointer == NULL || info->size < offsetof(hsa_amd_pointer_info_t, agentOwner) + sizeof(hsa_agent_t))
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    info->type = (uintptr_t)pointer - memory.start < memory.bytes ? memory.type : UNKNOWN;
    info->agentOwner.handle = FIRST_AGENT + memory.owner;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value) {
    if (attribute != HSA_AGENT_INFO_DEVICE || agent.handle - FIRST_AGENT > GPU)
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    *(int *)value = (int)(agent.handle - FIRST_AGENT);
    return HSA_STATUS_SUCCESS;
}
