/* Stands in for libnvidia-ml.so.1. Card N is GPU-cardN, and has the free GiB in STUB_FREE's
   Nth digit. The card named by STUB_BUSY runs process STUB_PID. STUB_FAIL is an error code.
   STUB_CUDA is the driver's CUDA version, and STUB_SM each card's compute capability. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned long long bytes;
typedef struct { bytes total, free, used; } Memory;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } Job;

int open_sessions;
static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

int nvmlInitWithFlags(unsigned flags) { open_sessions++; return 0; }
int nvmlShutdown(void) { open_sessions--; return 0; }
const char *nvmlErrorString(int code) { return "stub error"; }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *card) {
    if (strncmp(uuid, "GPU-card", 8)) return 6;
    *card = atoi(uuid + 8);
    return 0;
}

int nvmlDeviceGetUUID(long card, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-card%ld", card);
    return 0;
}

int nvmlDeviceGetMemoryInfo(long card, Memory *memory) {
    memory->total = 10ULL << 30;
    memory->free = (bytes)(getenv("STUB_FREE")[card - 1] - '0') << 30;
    memory->used = memory->total - memory->free;
    return setting("STUB_FAIL");
}

int nvmlDeviceGetComputeRunningProcesses_v3(long card, unsigned *count, Job *jobs) {
    if (setting("STUB_FAIL")) return setting("STUB_FAIL");
    *count = card == setting("STUB_BUSY");
    if (*count && !jobs) return 7;
    if (*count) *jobs = (Job){setting("STUB_PID"), -1ULL}; /* memory use: not available */
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) { *count = strlen(getenv("STUB_FREE")); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = setting("STUB_CUDA"); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = index + 1; return 0; }

int nvmlDeviceGetCudaComputeCapability(long card, int *major, int *minor) {
    *major = setting("STUB_SM") / 10;
    *minor = setting("STUB_SM") % 10;
    return 0;
}
