// Allocations, pointer attributes and IPC.
//
// Device addresses lie in a range that the host cannot touch. The bytes are in a memory file, which
// another process opens through /proc.

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

#define ARENA_BYTES (32ull << 30)
#define HEADER_BYTES 65536
#define ALIGNMENT 256

struct handle { uint64_t pid, fd, id, unused[5]; };

static struct allocation *allocations;
static uint64_t last_id;

struct allocation *find(uint64_t address, uint64_t bytes) {
    for (struct allocation *a = allocations; a; a = a->next)
        if (address - a->base < a->bytes && bytes <= a->bytes - (address - a->base)) return a;
    return NULL;
}

// Memory from cuMemMap is followed by as much again that is only reserved.
static uint64_t reserved(uint64_t bytes, enum kind kind) { return bytes << (kind == VIRTUAL); }

static const struct allocation *find_reserved(uint64_t address) {
    for (struct allocation *a = allocations; a; a = a->next)
        if (address - a->base < reserved(a->bytes, a->kind)) return a;
    return NULL;
}

void check_readable(int device, const struct allocation *a) {
    // CUDA leaves this undefined. It is no misuse, as no program can rule out a neighbour's death.
    if (a->is_orphan && !values.fault) values.fault = ILLEGAL_ADDRESS;
    if (a->shared->owner_only && a->shared->device != device && !values.fault)
        values.fault = misuse(ILLEGAL_ADDRESS, "a peer's read after a flush for the owner only");
}

// The owner and the importers of an allocation each lock a byte of its file. The kernel drops a
// process's locks when it exits, as the driver drops its mappings.
enum holder { OWNER, IMPORTER };

static void hold(const struct allocation *a, enum holder holder) {
    fcntl(a->fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = holder, .l_len = 1});
}

static bool is_held_by(const struct allocation *a, enum holder holder) {
    struct flock probe = {.l_type = F_WRLCK, .l_start = holder, .l_len = 1};
    return !fcntl(a->fd, F_OFD_GETLK, &probe) && probe.l_type != F_UNLCK;
}

void find_orphans(void) {
    for (struct allocation *a = allocations; a; a = a->next)
        a->is_orphan = a->kind == IMPORTED && !is_held_by(a, OWNER);
}

void show_to_peers(void) {
    for (struct allocation *a = allocations; a; a = a->next)
        if (a->kind == ORDINARY && a->device == current_device()) a->shared->owner_only = false;
}

// The lowest free address, so that a freed one is reused at once. It is never on a page boundary.
static uint64_t place(uint64_t bytes) {
    static uint64_t arena;
    if (!arena) {
        void *at = mmap(NULL, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (at == MAP_FAILED) return 0;
        arena = (uintptr_t)at;
    }
    uint64_t base = arena + ALIGNMENT;
    for (struct allocation *a = allocations; a; a = a->next) {
        if (a->kind == PINNED) continue;
        if (base + bytes <= a->base) break;
        base = ((a->base + reserved(a->bytes, a->kind)) | 4095) + 1 + ALIGNMENT;
    }
    return base + bytes <= arena + ARENA_BYTES ? base : 0;
}

// Maps a file, which it takes over, as an allocation of the current device.
static struct allocation *add(int fd, uint64_t bytes, enum kind kind) {
    char *file = mmap(NULL, HEADER_BYTES + bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    uint64_t base = kind == PINNED ? (uintptr_t)file + HEADER_BYTES : place(reserved(bytes, kind));
    struct allocation *a = file != MAP_FAILED && base ? malloc(sizeof *a) : NULL;
    if (!a) {
        if (file != MAP_FAILED) munmap(file, HEADER_BYTES + bytes);
        close(fd);
        return NULL;
    }
    struct allocation **link = &allocations;
    while (*link && (*link)->base < base) link = &(*link)->next;
    *a = (struct allocation){
        .next = *link, .base = base, .bytes = bytes, .id = ++last_id, .kind = kind, .fd = fd,
        .device = current_device(), .shared = (struct shared *)file, .data = file + HEADER_BYTES};
    values.allocations++;
    return *link = a;
}

static void discard(struct allocation *a) {
    struct allocation **link = &allocations;
    while (*link != a) link = &(*link)->next;
    *link = a->next;
    munmap(a->shared, HEADER_BYTES + a->bytes);
    close(a->fd);
    free(a);
    values.allocations--;
}

// Allocates any kind of memory, as another framework might. It is not zeroed.
int standin_alloc(uint64_t *address, size_t bytes, enum kind kind) {
    ENTER_OUTSIDE_CAPTURE();
    if (!bytes) return misuse(INVALID_VALUE, "an empty allocation");
    int fd = bytes < ARENA_BYTES ? memfd_create("standin-cuda", MFD_CLOEXEC) : -1;
    if (fd < 0) return OUT_OF_MEMORY;
    if (ftruncate(fd, (off_t)(HEADER_BYTES + bytes))) return close(fd), OUT_OF_MEMORY;
    struct allocation *a = add(fd, bytes, kind);
    if (!a) return OUT_OF_MEMORY;
    *a->shared = (struct shared){(uint64_t)getpid() << 32 | a->id, bytes, a->device, false};
    hold(a, OWNER);
    if (!values.dry) memset(a->data, 0xa5, bytes);
    *address = a->base;
    return 0;
}

int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
    return standin_alloc(address, bytes, ORDINARY);
}

int cuMemHostAlloc(uint64_t *address, size_t bytes, unsigned flags) {
    return flags & ~7u ? INVALID_VALUE : standin_alloc(address, bytes, PINNED);
}

static int release(uint64_t address, bool pinned) {
    ENTER_OUTSIDE_CAPTURE();
    synchronize_device();
    struct allocation *a = find(address, 1);
    if (!a || a->base != address || a->kind == IMPORTED || (a->kind == PINNED) != pinned)
        return misuse(INVALID_VALUE, "to free what was not allocated");
    if (is_held_by(a, IMPORTER)) return misuse(NOT_PERMITTED, "to free memory that a peer has open");
    discard(a);
    return 0;
}

int cuMemFree_v2(uint64_t address) { return release(address, false); }
int cuMemFreeHost(uint64_t address) { return release(address, true); }

int cuPointerGetAttributes(unsigned count, const int *names, void **out, uint64_t address) {
    LOCK();
    // Only the kind of memory and its device can be asked for without a context.
    bool needs_context = false;
    for (unsigned i = 0; i < count; i++) needs_context |= names[i] != 2 && names[i] != 8 && names[i] != 9;
    if (needs_context && check_context()) return check_context();
    const struct allocation *a = find_reserved(address);
    for (unsigned i = 0; i < count; i++) {
        uint32_t *narrow = out[i];
        uint64_t *wide = out[i];
        switch (names[i]) {
        case 2: *narrow = !a ? 0 : a->kind == PINNED ? 1 : 2; break;
        case 6: *narrow = a && a->sync_memops; break;
        case 7: *wide = a ? a->id : 0; break;
        case 8: *narrow = a && a->kind == MANAGED; break;
        case 9: *narrow = a ? (uint32_t)a->device : (uint32_t)-2; break;
        case 10: *narrow = a && a->kind == ORDINARY; break;
        case 11: *wide = a ? a->base : 0; break;
        case 12: *wide = a ? reserved(a->bytes, a->kind) : 0; break;
        case 13: *narrow = find(address, 1) != NULL; break;
        case 17: *wide = a && a->kind == POOL ? (uintptr_t)&allocations : 0; break;
        default: return misuse(INVALID_VALUE, "a pointer attribute that is not modelled");
        }
    }
    return 0;
}

int cuPointerSetAttribute(const unsigned *value, int name, uint64_t address) {
    ENTER();
    wait_unless_running();
    struct allocation *a = find(address, 1);
    if (!a || name != 6) return misuse(INVALID_VALUE, "to set a pointer attribute");
    if (a->kind == VIRTUAL) return NOT_SUPPORTED;
    a->sync_memops = *value;
    return 0;
}

int cuIpcGetMemHandle(struct handle *handle, uint64_t address) {
    ENTER();
    struct allocation *a = find(address, 1);
    if (!a || a->base != address || a->kind != ORDINARY)
        return misuse(INVALID_VALUE, "an IPC handle for other than the base of ordinary memory");
    *handle = (struct handle){(uint64_t)getpid(), (uint64_t)a->fd, a->shared->id, {0}};
    return 0;
}

int cuIpcOpenMemHandle_v2(uint64_t *address, struct handle handle, unsigned flags) {
    ENTER();
    if (flags != 1) return misuse(INVALID_VALUE, "to open a handle without lazy peer access");
    if (handle.pid == (uint64_t)getpid()) return misuse(INVALID_CONTEXT, "our own handle");
    if (!values.ipc) return NOT_SUPPORTED;
    struct allocation *a = allocations;
    for (int device = current_device(); a; a = a->next)
        if (a->kind == IMPORTED && a->shared->id == handle.id && a->device == device) break;
    if (!a) {
        // Only the stand-in's own files are opened, whatever a damaged handle names.
        char path[64], target[64] = "";
        snprintf(path, sizeof path, "/proc/%u/fd/%u", (unsigned)handle.pid, (unsigned)handle.fd);
        if (readlink(path, target, sizeof target - 1) < 0 || !strstr(target, "memfd:standin-cuda "))
            return INVALID_HANDLE;
        struct shared header;
        int fd = open(path, O_RDWR | O_CLOEXEC);
        if (fd < 0) return INVALID_HANDLE;
        if (pread(fd, &header, sizeof header, 0) != sizeof header || header.id != handle.id)
            return close(fd), INVALID_HANDLE;
        if (header.device != current_device() && !values.peer_access)
            return close(fd), PEER_ACCESS_UNSUPPORTED;
        if (!(a = add(fd, header.bytes, IMPORTED))) return OUT_OF_MEMORY;
        hold(a, IMPORTER);
    }
    a->references++;
    *address = a->base;
    return 0;
}

// It does not wait for the work that uses the mapping.
// After a fault this fails like every call, but a dead context holds nothing open.
int cuIpcCloseMemHandle(uint64_t address) {
    LOCK();
    if (!values.fault && check_context()) return INVALID_CONTEXT;
    wait_unless_running();
    struct allocation *a = find(address, 1);
    if (!a || a->base != address || a->kind != IMPORTED)
        return misuse(INVALID_VALUE, "to close what was not opened");
    if (--a->references == 0) discard(a);
    return (int)values.fault;
}
