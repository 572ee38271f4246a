/* What the stand-in for AMD's HSA runtime offers to the test. */

/* As in hsa_amd_pointer_type_t and hsa_device_type_t. */
enum { UNKNOWN = 0, ALLOCATED = 1, LOCKED = 2, FROM_ANOTHER_PROCESS = 4 };
enum { CPU = 0, GPU = 1 };

/* Initialises the runtime, which from then on reports this memory, and no other, as given. */
void standin_describe(void *start, size_t bytes, int type, int owner);
