// Export, the flush, and the hooks through which a simulated NIC of this process reaches memory.

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

// The content of a file that stands for a dma-buf.
struct dma_buf { uint64_t base, bytes, id; };

// A write that has completed for the NIC, but that the device does not see yet.
static struct landed {
    struct landed *next;
    uint64_t address, bytes, id;
    char data[];
} *landed;

static bool is_exportable(const struct allocation *a) {
    return a && a->kind == ORDINARY && a->sync_memops && values.gpudirect_rdma;
}

int cuMemGetHandleForAddressRange(int *fd, uint64_t base, size_t bytes, int type, uint64_t flags) {
    ENTER();
    if (!values.dma_buf) return misuse(NOT_SUPPORTED, "a dma-buf on a device that has none");
    // The first and the last page may reach past the allocation.
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    struct allocation *a = find(base + page - 1, 1);
    if (!a) a = find(base, 1);
    if (a && base + bytes >= a->base + a->bytes + page) a = NULL;
    if (type != 1 || flags || !bytes || (base | bytes) % page)
        return misuse(INVALID_VALUE, "a dma-buf of other than whole pages");
    if (!is_exportable(a) || a->device != current_device())
        return misuse(INVALID_VALUE, "a dma-buf of memory that is not fit for a NIC");
    if (values.fail_dma_buf) return OUT_OF_MEMORY;
    struct dma_buf content = {base, bytes, a->id};
    if ((*fd = memfd_create("standin-dma-buf", MFD_CLOEXEC)) < 0) return OUT_OF_MEMORY;
    if (write(*fd, &content, sizeof content) != sizeof content) return close(*fd), OUT_OF_MEMORY;
    return 0;
}

// Turns `at` into an address. It is an offset in the dma-buf `fd`, or an address if `fd` is -1.
static struct allocation *resolve(int fd, uint64_t *at, uint64_t bytes) {
    struct dma_buf content = {0};
    if (fd >= 0) {
        if (pread(fd, &content, sizeof content, 0) != sizeof content) return NULL;
        if (*at > content.bytes || bytes > content.bytes - *at) return NULL;
        *at += content.base;
    }
    struct allocation *a = find(*at, bytes);
    return is_exportable(a) && (fd < 0 || a->id == content.id) ? a : NULL;
}

bool standin_is_device(uint64_t address) {
    LOCK();
    struct allocation *a = find(address, 1);
    return a && a->kind != PINNED;
}

int standin_nic_write(int fd, uint64_t at, const void *data, size_t bytes) {
    LOCK();
    struct allocation *a = resolve(fd, &at, bytes);
    if (!a) return misuse(INVALID_VALUE, "a NIC's write to memory that is not exported");
    if (values.ordering >= 100) {
        memcpy(a->data + (at - a->base), data, bytes);
        return 0;
    }
    struct landed **link = &landed;
    while (*link) link = &(*link)->next;
    if (!(*link = malloc(sizeof **link + bytes))) return OUT_OF_MEMORY;
    **link = (struct landed){NULL, at, bytes, a->id};
    memcpy((*link)->data, data, bytes);
    return 0;
}

// A NIC sees its own writes, but does not make any stream run.
int standin_nic_read(int fd, uint64_t at, char *data, size_t bytes) {
    LOCK();
    struct allocation *a = resolve(fd, &at, bytes);
    if (!a) return misuse(INVALID_VALUE, "a NIC's read of memory that is not exported");
    memcpy(data, a->data + (at - a->base), bytes);
    for (struct landed *w = landed; w; w = w->next) {
        uint64_t start = w->address > at ? w->address : at;
        uint64_t end = w->address + w->bytes < at + bytes ? w->address + w->bytes : at + bytes;
        if (w->id == a->id && start < end)
            memcpy(data + (start - at), w->data + (start - w->address), end - start);
    }
    return 0;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
    ENTER();
    if (target || (scope != 100 && scope != 200)) return misuse(INVALID_VALUE, "a flush's scope");
    if (!values.flush) return NOT_SUPPORTED;
    values.flushes++;
    if (values.drop_flushes) return 0;
    if (scope == 200) show_to_peers();
    for (struct landed **link = &landed, *w; (w = *link);) {
        struct allocation *a = find(w->address, w->bytes);
        if (a && a->id == w->id) {
            if (a->device != current_device()) {
                link = &w->next;
                continue;
            }
            memcpy(a->data + (w->address - a->base), w->data, w->bytes);
            if (scope == 100) a->shared->owner_only = true;
        }
        *link = w->next;
        free(w);
    }
    return 0;
}
