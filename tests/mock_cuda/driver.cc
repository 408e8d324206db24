// The driver's API, which ortkit and the tests call through NVIDIA's bindings.
#include <dlfcn.h>

#include <cstdio>

#include "gpu.h"

#define ENTER CHECK(called(__func__))
#define ENTER_IN_CONTEXT \
    ENTER;               \
    if (current_device == NO_CONTEXT) return INVALID_CONTEXT

namespace {

constexpr intptr_t FIRST_CONTEXT = 0xC000;
constexpr unsigned NON_BLOCKING = 1;
enum PointerAttribute { MEMORY_TYPE = 2, IS_MANAGED = 8, ORDINAL = 9, START = 11, SIZE = 12 };

thread_local std::vector<int> earlier_devices;

void* context_of(int device) { return device == NO_CONTEXT ? 0 : (void*)(FIRST_CONTEXT + device); }
int device_of(void* context) { return context ? intptr_t(context) - FIRST_CONTEXT : NO_CONTEXT; }

Status copy_between(void* target, bool to_device, void* source, bool from_device, size_t size,
                    void* stream) {
    if (allocation_at(target).on_device() != to_device) return INVALID_VALUE;
    if (allocation_at(source).on_device() != from_device) return INVALID_VALUE;
    return copy(target, source, size, stream_of(stream));
}

}  // namespace

extern "C" {

// The bindings find every other function through this one.
int cuGetProcAddress_v2(const char* name, void** out, int, uint64_t, void*) {
    void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *out = dlsym(self, name);
    if (!*out) *out = dlsym(self, (std::string(name) + "_v2").c_str());
    return SUCCESS;
}

// Devices and contexts

int cuInit(unsigned) { return device_count() ? SUCCESS : NO_DEVICE; }
int cuDriverGetVersion(int* out) { return *out = mock_settings.driver_version, SUCCESS; }
int cuDeviceGetCount(int* out) { return *out = device_count(), SUCCESS; }

int cuDeviceGet(int* out, int index) {
    *out = index;
    return 0 <= index && index < device_count() ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGetName(char* out, int size, int device) {
    return snprintf(out, size, "Mock GPU %d", device), SUCCESS;
}

int cuDeviceTotalMem_v2(size_t* out, int) { return *out = mock_settings.capacity, SUCCESS; }

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    return *free = *total = mock_settings.capacity, SUCCESS;
}

int cuDevicePrimaryCtxRetain(void** out, int device) { return *out = context_of(device), SUCCESS; }
int cuCtxGetCurrent(void** out) { return *out = context_of(current_device), SUCCESS; }
int cuCtxSetCurrent(void* context) { return current_device = device_of(context), SUCCESS; }

int cuCtxGetDevice(int* out) {
    ENTER_IN_CONTEXT;
    return *out = current_device, SUCCESS;
}

int cuCtxPushCurrent_v2(void* context) {
    ENTER;
    earlier_devices.push_back(current_device);
    return cuCtxSetCurrent(context);
}

int cuCtxPopCurrent_v2(void** out) {
    ENTER;
    if (earlier_devices.empty()) return INVALID_CONTEXT;
    if (out) cuCtxGetCurrent(out);
    current_device = earlier_devices.back();
    earlier_devices.pop_back();
    return SUCCESS;
}

int cuCtxSynchronize() {
    ENTER_IN_CONTEXT;
    return synchronize(__func__, streams_of(current_device));
}

// Streams and events

int cuStreamCreate(void** out, unsigned flags) {
    ENTER_IN_CONTEXT;
    return *out = new_stream(current_device, flags != NON_BLOCKING), SUCCESS;
}

int cuStreamGetCtx(void* handle, void** out) {
    ENTER_IN_CONTEXT;
    Stream* stream = stream_of(handle);
    return stream ? (*out = context_of(stream->device), SUCCESS) : INVALID_HANDLE;
}

int cuStreamSynchronize(void* handle) {
    ENTER_IN_CONTEXT;
    Stream* stream = stream_of(handle);
    return stream ? synchronize(__func__, {stream}) : INVALID_HANDLE;
}

int cuEventCreate(Event** out, unsigned) {
    ENTER_IN_CONTEXT;
    return *out = new Event, SUCCESS;
}

int cuCtxRecordEvent(void* context, Event* event) {
    ENTER;
    CHECK(outside_capture(__func__));
    return *event = record(streams_of(device_of(context))), SUCCESS;
}

int cuEventQuery(Event* event) {
    ENTER;
    CHECK(outside_capture(__func__));
    return has_passed(*event) ? SUCCESS : NOT_READY;
}

int cuEventSynchronize(Event* event) {
    ENTER;
    CHECK(outside_capture(__func__));
    return wait_for(*event), SUCCESS;
}

int cuEventDestroy(Event* event) {
    ENTER;
    return delete event, SUCCESS;
}

// Memory

int cuMemAlloc(void** out, size_t size) {
    ENTER_IN_CONTEXT;
    return allocate(out, size, DEVICE, current_device);
}

int cuMemAllocManaged(void** out, size_t size, unsigned) {
    ENTER_IN_CONTEXT;
    return allocate(out, size, MANAGED, current_device);
}

int cuMemHostAlloc(void** out, size_t size, unsigned) {
    ENTER_IN_CONTEXT;
    return allocate(out, size, PINNED, current_device);
}

int cuMemFree(void* start) {
    ENTER_IN_CONTEXT;
    return release(start, false);
}

int cuMemFreeHost(void* start) {
    ENTER_IN_CONTEXT;
    return release(start, true);
}

int cuMemcpyHtoDAsync(void* target, void* source, size_t size, void* stream) {
    ENTER_IN_CONTEXT;
    return copy_between(target, true, source, false, size, stream);
}

int cuMemcpyDtoHAsync(void* target, void* source, size_t size, void* stream) {
    ENTER_IN_CONTEXT;
    return copy_between(target, false, source, true, size, stream);
}

int cuMemcpyDtoDAsync(void* target, void* source, size_t size, void* stream) {
    ENTER_IN_CONTEXT;
    return copy_between(target, true, source, true, size, stream);
}

int cuPointerGetAttributes(unsigned count, PointerAttribute* wanted, void** out, void* address) {
    ENTER_IN_CONTEXT;
    Allocation found = allocation_at(address);
    for (unsigned index = 0; index < count; index++) {
        switch (wanted[index]) {
            case MEMORY_TYPE: *(int*)out[index] = std::min(found.kind, DEVICE); break;
            case IS_MANAGED: *(bool*)out[index] = found.kind == MANAGED; break;
            case ORDINAL: *(int*)out[index] = found.device; break;
            case START: *(void**)out[index] = found.start; break;
            case SIZE: *(size_t*)out[index] = found.size; break;
            default: return INVALID_VALUE;
        }
    }
    return SUCCESS;
}

}  // extern "C"
