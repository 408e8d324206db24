// CUDA's runtime API, which ONNX Runtime calls.
#include <cstring>
#include <map>

#include "gpu.h"

// build.py writes these, as each version of CUDA lays out cudaDeviceProp differently.
extern const int CUDA_VERSION;
extern const std::vector<unsigned char> DEVICE_PROPERTIES;

#define ENTER CHECK(called(__func__))

namespace {

constexpr unsigned NON_BLOCKING = 1;
constexpr int GLOBAL_CAPTURE = 0;
enum DeviceAttribute { PROCESSORS = 16, MAJOR = 75, MINOR = 76, SHARED_MEMORY = 97 };

struct Dim3 { unsigned x, y, z; };
struct Launch { Dim3 grid, block; size_t shared_bytes; void* stream; };
struct PointerAttributes { int kind, device; const void *on_device, *on_host; };

thread_local Launch next_launch;
// By the address of each one's stub on the host. It is filled while the provider loads.
auto& kernel_names = *new std::map<const void*, const char*>;

}  // namespace

extern "C" {

// Devices

int cudaGetDeviceCount(int* out) { return (*out = device_count()) ? SUCCESS : NO_DEVICE; }
int cudaGetDevice(int* out) { return *out = current_or_first(), SUCCESS; }
int cudaSetDevice(int device) { return current_device = device, SUCCESS; }
int cudaDriverGetVersion(int* out) { return *out = mock_settings.driver_version, SUCCESS; }
int cudaRuntimeGetVersion(int* out) { return *out = CUDA_VERSION, SUCCESS; }
int cudaGetLastError() { return SUCCESS; }
int cudaPeekAtLastError() { return SUCCESS; }
const char* cudaGetErrorName(int) { return "mock"; }
const char* cudaGetErrorString(int e) { return e == OUT_OF_MEMORY ? "out of memory" : "refused"; }

int cudaGetDeviceProperties(void* out, int) {
    return memcpy(out, DEVICE_PROPERTIES.data(), DEVICE_PROPERTIES.size()), SUCCESS;
}

int cudaGetDeviceProperties_v2(void* out, int index) { return cudaGetDeviceProperties(out, index); }

int cudaDeviceGetAttribute(int* out, DeviceAttribute attribute, int) {
    std::map<int, int> h100 = {{PROCESSORS, 132}, {MAJOR, 9}, {MINOR, 0}, {SHARED_MEMORY, 232448}};
    return *out = h100.count(attribute) ? h100[attribute] : 1024, SUCCESS;
}

int cudaDeviceSynchronize() {
    ENTER;
    return synchronize(__func__, streams_of(current_or_first()));
}

// Memory

int cudaMemGetInfo(size_t* free, size_t* total) {
    return *free = *total = mock_settings.capacity, SUCCESS;
}

int cudaMalloc(void** out, size_t size) {
    ENTER;
    return allocate(out, size, DEVICE, current_or_first());
}

int cudaMallocHost(void** out, size_t size) {
    ENTER;
    return allocate(out, size, PINNED, current_or_first());
}

int cudaHostAlloc(void** out, size_t size, unsigned) { return cudaMallocHost(out, size); }

int cudaFree(void* start) {
    ENTER;
    return start ? release(start, false) : SUCCESS;
}

int cudaFreeHost(void* start) {
    ENTER;
    return start ? release(start, true) : SUCCESS;
}

int cudaPointerGetAttributes(PointerAttributes* out, const void* address) {
    Allocation found = allocation_at(address);
    return *out = {found.kind, found.device, address, address}, SUCCESS;
}

int cudaMemcpyAsync(void* target, const void* source, size_t size, int, void* stream) {
    ENTER;
    return copy(target, source, size, stream_of(stream));
}

// Despite its name, it may return before a copy to the device is done.
int cudaMemcpy(void* target, const void* source, size_t size, int) {
    ENTER;
    CHECK(outside_capture(__func__));
    Stream* stream = stream_of(nullptr);
    CHECK(copy(target, source, size, stream));
    bool is_pinned = allocation_at(source).kind == PINNED || allocation_at(target).kind == PINNED;
    return is_pinned ? synchronize(__func__, {stream}) : SUCCESS;
}

int cudaMemsetAsync(void* target, int value, size_t size, void* stream) {
    return submit(stream_of(stream), [=] { memset(target, value, size); }), SUCCESS;
}

int cudaMemset(void* target, int value, size_t size) {
    return cudaMemsetAsync(target, value, size, nullptr);
}

// Streams and events

int cudaStreamCreateWithFlags(void** out, unsigned flags) {
    return *out = new_stream(current_or_first(), flags != NON_BLOCKING), SUCCESS;
}

int cudaStreamCreate(void** out) { return cudaStreamCreateWithFlags(out, 0); }

int cudaStreamCreateWithPriority(void** out, unsigned flags, int) {
    return cudaStreamCreateWithFlags(out, flags);
}

int cudaStreamSynchronize(void* stream) {
    ENTER;
    return synchronize(__func__, {stream_of(stream)});
}

// Waiting at once also answers a caller that polls.
int cudaStreamQuery(void* stream) { return cudaStreamSynchronize(stream); }

int cudaLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
    return submit(stream_of(stream), [=] { function(argument); }), SUCCESS;
}

int cudaEventCreate(Event** out) { return *out = new Event, SUCCESS; }
int cudaEventCreateWithFlags(Event** out, unsigned) { return cudaEventCreate(out); }
int cudaEventDestroy(Event* event) { return delete event, SUCCESS; }
int cudaEventRecord(Event* event, void* on) { return *event = record({stream_of(on)}), SUCCESS; }
int cudaEventRecordWithFlags(Event* event, void* on, unsigned) { return cudaEventRecord(event, on); }
int cudaEventSynchronize(Event* event) { return wait_for(*event), SUCCESS; }
int cudaEventQuery(Event* event) { return cudaEventSynchronize(event); }

int cudaStreamWaitEvent(void* stream, Event* event, unsigned) {
    return submit(stream_of(stream), [recorded = *event] { wait_for(recorded); }), SUCCESS;
}

// Graphs

int cudaStreamBeginCapture(void* stream, int mode) {
    ENTER;
    return begin_capture(stream_of(stream), mode == GLOBAL_CAPTURE);
}

int cudaStreamIsCapturing(void* stream, int* out) {
    return *out = stream_of(stream)->capture != nullptr, SUCCESS;
}

int cudaStreamEndCapture(void* stream, Graph** out) {
    return *out = end_capture(stream_of(stream)), SUCCESS;
}

int cudaGraphInstantiate(Graph** out, Graph* graph, uint64_t) { return *out = graph, SUCCESS; }

int cudaGraphLaunch(Graph* graph, void* stream) {
    ENTER;
    for (const Work& work : *graph) submit(stream_of(stream), work);
    return SUCCESS;
}

// Kernels. The compiler turns `kernel<<<...>>>(...)` into these calls.

void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}

void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) {
    kernel_names[stub] = name;
}

int __cudaGetKernel(const void** out, const void* stub) { return *out = stub, SUCCESS; }

int __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, void* stream) {
    return next_launch = {grid, block, shared_bytes, stream}, SUCCESS;
}

int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, void** stream) {
    *grid = next_launch.grid, *block = next_launch.block;
    *shared_bytes = next_launch.shared_bytes, *stream = next_launch.stream;
    return SUCCESS;
}

int cudaLaunchKernel(const void* stub, Dim3, Dim3, void** arguments, size_t, void* stream) {
    ENTER;
    auto found = kernel_names.find(stub);
    const char* name = found == kernel_names.end() ? "a kernel with no name" : found->second;
    return submit(stream_of(stream), kernel(name, arguments)), SUCCESS;
}

int __cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared,
                       void* stream) {
    return cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out) { return *out = 2, SUCCESS; }

// The other libraries need only to start. kernels.cc has cuBLAS.

int cublasLtCreate(void** out) { return *out = new char, SUCCESS; }
int cudnnCreate(void** out) { return *out = new char, SUCCESS; }
size_t cudnnGetVersion() { return 90000; }  // too old to be asked for attention

}  // extern "C"
