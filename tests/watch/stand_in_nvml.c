// The calls of nvml.h that the monitor makes. A GPU is a folder under $STAND_IN_GPUS, named by its bus id, with files:
// `status` (what its queries return), `ecc0` and `ecc1` (corrected and uncorrected errors), and `xids`, one a line.
// Each call waits while $STAND_IN_GPUS/blocked exists.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10 };
typedef struct nvmlDevice_st { char folder[4000]; } *nvmlDevice_t;
typedef struct nvmlEventSet_st { nvmlDevice_t device; int delivered; } *nvmlEventSet_t;
typedef struct {
  nvmlDevice_t device;
  unsigned long long eventType, eventData;
  unsigned int gpuInstanceId, computeInstanceId;
} nvmlEventData_t;

static int is_initialised;

static int exists(const char* name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_GPUS"), name);
  return access(path, F_OK) == 0;
}

static int read_number(nvmlDevice_t device, const char* name, int line, unsigned long long* number) {
  while (exists("blocked")) usleep(10000);
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", device->folder, name);
  FILE* file = fopen(path, "r");
  int found = file != NULL;
  while (found && line-- >= 0) found = fscanf(file, "%llu", number) == 1;
  if (file) fclose(file);
  return found;
}

static int status_of(nvmlDevice_t device) {
  unsigned long long status;
  return read_number(device, "status", 0, &status) ? (int)status : SUCCESS;
}

int nvmlInit_v2(void) { return is_initialised = 1, SUCCESS; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, nvmlDevice_t* device) {
  if (!is_initialised) return UNINITIALIZED;
  if (!exists(id)) return NOT_FOUND;
  *device = malloc(sizeof **device);
  snprintf((*device)->folder, sizeof(*device)->folder, "%s/%s", getenv("STAND_IN_GPUS"), id);
  return status_of(*device);
}

int nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, int type, int counter, unsigned long long* count) {
  if (!device || counter != 0) return INVALID_ARGUMENT;
  if (status_of(device)) return status_of(device);
  return read_number(device, type ? "ecc1" : "ecc0", 0, count) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlEventSetCreate(nvmlEventSet_t* set) { return *set = calloc(1, sizeof **set), SUCCESS; }

int nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
  unsigned long long earlier;
  if (types != 0x8) return NOT_SUPPORTED;
  set->device = device;
  while (read_number(device, "xids", set->delivered, &earlier)) set->delivered++;  // those are not recorded
  return SUCCESS;
}

int nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t* data, unsigned int milliseconds) {
  unsigned long long xid;
  if (!read_number(set->device, "xids", set->delivered, &xid)) return usleep(milliseconds * 1000), TIMEOUT;
  set->delivered++;
  *data = (nvmlEventData_t){set->device, 0x8, xid, ~0u, ~0u};
  return SUCCESS;
}
