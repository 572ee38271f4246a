/* The stand-in's registrations. It reaches GPU memory through the stand-in CUDA driver. */

#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "standin.h"

/* A function of the stand-in driver, or null if that is not loaded. */
static void *gpu_hook(const char *name)
{
    void *driver = dlopen("libcuda.so", RTLD_NOW | RTLD_NOLOAD);
    return driver ? dlsym(driver, name) : NULL;
}

int sharp_coll_reg_mr_v2(struct sharp_coll_context *context, void *start, size_t bytes,
                         const struct sharp_coll_reg_params *params, void **result)
{
    int status = enter(context, "reg_mr");
    if (status < 0)
        return status;
    bool (*is_device)(uint64_t) = gpu_hook("standin_is_device");
    struct region *region, wanted = {context, start, bytes, .dma_buf = -1};
    wanted.is_on_gpu = is_device && is_device((uintptr_t)start);
    uint64_t both = SHARP_COLL_REG_FIELD_DMABUF_FD | SHARP_COLL_REG_FIELD_DMABUF_OFFSET;
    if (!start || !bytes || (params && (params->field_mask != both || !wanted.is_on_gpu)))
        return INVALID;
    if (params) {
        wanted.dma_buf_offset = params->dmabuf_offset;
        if ((wanted.dma_buf = fcntl(params->dmabuf_fd, F_DUPFD_CLOEXEC, 0)) < 0)
            return INVALID;
    }
    if (!(*result = region = malloc(sizeof *region)))
        die("out of memory");
    *region = wanted;
    context->regions++;
    return SHARP_COLL_SUCCESS;
}

int sharp_coll_reg_mr(struct sharp_coll_context *context, void *start, size_t bytes, void **region)
{
    return sharp_coll_reg_mr_v2(context, start, bytes, NULL, region);
}

int sharp_coll_dereg_mr(struct sharp_coll_context *context, void *handle)
{
    struct region *region = handle;
    int status = enter(context, "dereg_mr");
    if (status < 0)
        return status;
    abandon_requests(&context->comm);
    if (region->context != context)
        die("an unknown region was deregistered");
    if (region->dma_buf >= 0)
        close(region->dma_buf);
    region->context = NULL;
    free(region);
    context->regions--;
    return SHARP_COLL_SUCCESS;
}

int check_buffer(const struct sharp_coll_context *context, const struct sharp_coll_data_desc *desc,
                 size_t bytes)
{
    const struct region *region = desc->buffer.mem_handle;
    if (!region || region->context != context)
        return UNREGISTERED;
    if (desc->unused || desc->type != SHARP_DATA_BUFFER || desc->buffer.length != bytes ||
        bytes == 0 || desc->mem_type != (region->is_on_gpu ? SHARP_MEM_TYPE_CUDA : SHARP_MEM_TYPE_HOST))
        return INVALID;
    if (bytes > MAX_BYTES)
        return TOO_LONG;
    size_t offset = (uintptr_t)desc->buffer.ptr - (uintptr_t)region->start;
    if (offset > region->bytes || bytes > region->bytes - offset)
        return UNREGISTERED;
    return SHARP_COLL_SUCCESS;
}

static void access_gpu(const char *hook, const struct sharp_coll_data_desc *desc, const char *data,
                       size_t bytes)
{
    const struct region *region = desc->buffer.mem_handle;
    int (*access)(int, uint64_t, const void *, size_t) = gpu_hook(hook);
    uint64_t at = (uintptr_t)desc->buffer.ptr;
    if (region->dma_buf >= 0)
        at += region->dma_buf_offset - (uintptr_t)region->start;
    if (access(region->dma_buf, at, data, bytes))
        die("the driver has refused an access to GPU memory");
}

void read_buffer(const struct sharp_coll_data_desc *desc, char *to, size_t bytes)
{
    if (desc->mem_type == SHARP_MEM_TYPE_CUDA)
        access_gpu("standin_nic_read", desc, to, bytes);
    else if (bytes)
        memcpy(to, desc->buffer.ptr, bytes);
}

void write_buffer(const struct sharp_coll_data_desc *desc, const char *from, size_t bytes)
{
    if (desc->mem_type == SHARP_MEM_TYPE_CUDA)
        access_gpu("standin_nic_write", desc, from, bytes);
    else if (bytes)
        memcpy(desc->buffer.ptr, from, bytes);
}
