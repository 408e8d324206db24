// Two GPUs, as far as their memory, streams and captures go. __init__.py has the overview.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

// The driver and cudart give these errors the same numbers.
enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    CAPTURE_UNSUPPORTED = 900,
};

#define CHECK(call) \
    if (Status status = (call)) return status

// What tests may change.
struct Settings {
    int driver_version;
    size_t capacity;   // of all memory together
    int capture_ms;    // how long a capture lasts at least, so that other threads meet it
};
extern "C" Settings mock_settings;

int device_count();
// The device whose context is current on this thread, or NO_CONTEXT.
extern thread_local int current_device;
constexpr int NO_CONTEXT = -1;
int current_or_first();

// Logs by name, which tests read: "calls" and "violations".
void note(const std::string& log, const std::string& line);
// Notes a call, and gives the failure that a test has arranged for it.
Status called(const char* function);
// Fails during a capture, as allocating and waiting do.
Status outside_capture(const char* function);

// Memory

enum Kind { PAGEABLE, PINNED, DEVICE, MANAGED };
struct Allocation {
    char* start = nullptr;
    size_t size = 0;
    Kind kind = PAGEABLE;
    int device = -2;  // as the driver answers for memory that it does not know
    bool on_device() const { return kind >= DEVICE; }
};

Status allocate(void** out, size_t size, Kind kind, int device);
Status release(void* start, bool pinned);
Allocation allocation_at(const void* address);

// Streams

using Work = std::function<void()>;
using Graph = std::vector<Work>;
struct Stream {
    int device;
    bool follows_default;  // false if it was made "non-blocking"
    std::deque<Work> queue;
    uint64_t submitted = 0, finished = 0;
    Graph* capture = nullptr;
};
// How much work some streams had been given when it was recorded.
using Event = std::vector<std::pair<Stream*, uint64_t>>;

Stream* new_stream(int device, bool follows_default);
// Null if there is no such stream. The handles 0, 1 and 2 stand for the default stream.
Stream* stream_of(void* handle);
std::vector<Stream*> streams_of(int device);

void submit(Stream* stream, Work work);
Event record(const std::vector<Stream*>& streams);
bool has_passed(const Event& event);
// Only this does any work, and only what the event needs.
void wait_for(const Event& event);
Status synchronize(const char* function, const std::vector<Stream*>& streams);

Status copy(void* target, const void* source, size_t size, Stream* stream);

Status begin_capture(Stream* stream, bool binds_other_threads);
Graph* end_capture(Stream* stream);

// The work of a launch. It reads `arguments` now, as the driver does.
Work kernel(const char* mangled_name, void** arguments);
