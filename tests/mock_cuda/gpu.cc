#include "gpu.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>

Settings mock_settings = {13000, size_t(80) << 30, 0};
thread_local int current_device = NO_CONTEXT;

namespace {

struct State {
    std::recursive_mutex tables;   // held briefly, for all that follows
    std::recursive_mutex working;  // held while queued work is done, which may call back
    std::map<std::string, std::string> logs;
    std::map<std::string, Status> failures;
    std::map<char*, Allocation, std::greater<>> allocations;
    size_t used = 0;
    std::vector<Stream*> streams = {new Stream{0, false}, new Stream{1, false}};  // the defaults
    std::map<std::thread::id, bool> captures;  // whether each binds the other threads too
};
// Never destroyed, because the runtime frees its memory during exit.
State& state = *new State;
#define LOCKED std::lock_guard<std::recursive_mutex> locked(state.tables)

constexpr size_t LONGEST_LOG = 1 << 20;

bool overruns(const void* address, size_t size) {
    Allocation found = allocation_at(address);
    return found.kind != PAGEABLE && (const char*)address + size > found.start + found.size;
}

// A graph keeps the addresses of a copy, and reads them again in each replay.
Work captured_copy(void* target, const void* source, size_t size) {
    bool is_upload = allocation_at(source).kind == PINNED;
    std::string captured = is_upload ? std::string((const char*)source, size) : "";
    return [=] {
        if (allocation_at(target).kind == PAGEABLE || allocation_at(source).kind == PAGEABLE)
            return note("violations", "A graph copies memory that is pageable or was freed.");
        if (is_upload && memcmp(captured.data(), source, size))
            note("violations", "A graph uploads pinned memory that changed after its capture.");
        memmove(target, source, size);
    };
}

}  // namespace

int device_count() {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && !*visible ? 0 : 2;
}

int current_or_first() { return std::max(current_device, 0); }

void note(const std::string& log, const std::string& line) {
    LOCKED;
    if (state.logs[log].size() < LONGEST_LOG) state.logs[log] += line + "\n";
}

Status called(const char* function) {
    LOCKED;
    note("calls", function);
    return state.failures[function];
}

Status outside_capture(const char* function) {
    LOCKED;
    for (auto [thread, binds_others] : state.captures) {
        if (binds_others || thread == std::this_thread::get_id()) {
            note("violations", std::string(function) + " was called during a capture.");
            return CAPTURE_UNSUPPORTED;
        }
    }
    return SUCCESS;
}

Status allocate(void** out, size_t size, Kind kind, int device) {
    CHECK(outside_capture("An allocation"));
    LOCKED;
    if (!size) return INVALID_VALUE;
    if (state.used + size > mock_settings.capacity) return OUT_OF_MEMORY;
    // Pages that are never touched cost nothing, and a use after the release is a crash.
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *out = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (*out == MAP_FAILED) return OUT_OF_MEMORY;
    state.allocations[(char*)*out] = {(char*)*out, size, kind, device};
    state.used += size;
    return SUCCESS;
}

Status release(void* start, bool pinned) {
    Allocation found = allocation_at(start);
    if (!start || found.start != start || (found.kind == PINNED) != pinned) return INVALID_VALUE;
    CHECK(synchronize("A release", streams_of(found.device)));
    LOCKED;
    state.allocations.erase(found.start);
    state.used -= found.size;
    munmap(start, found.size);
    return SUCCESS;
}

Allocation allocation_at(const void* address) {
    LOCKED;
    auto below = state.allocations.lower_bound((char*)address);
    bool inside = below != state.allocations.end() && address < below->first + below->second.size;
    return inside ? below->second : Allocation();
}

Stream* new_stream(int device, bool follows_default) {
    LOCKED;
    return state.streams.emplace_back(new Stream{device, follows_default});
}

Stream* stream_of(void* handle) {
    LOCKED;
    if (uintptr_t(handle) <= 2) return state.streams[current_or_first()];
    auto found = std::find(state.streams.begin(), state.streams.end(), handle);
    return found == state.streams.end() ? nullptr : *found;
}

std::vector<Stream*> streams_of(int device) {
    LOCKED;
    std::vector<Stream*> found;
    for (Stream* stream : state.streams)
        if (stream->device == device) found.push_back(stream);
    return found;
}

void submit(Stream* stream, Work work) {
    LOCKED;
    if (stream->capture) return stream->capture->push_back(work);
    if (stream->follows_default)
        work = [work, earlier = record({state.streams[stream->device]})] { wait_for(earlier), work(); };
    stream->queue.push_back(work);
    stream->submitted++;
}

Event record(const std::vector<Stream*>& streams) {
    LOCKED;
    Event event;
    for (Stream* stream : streams) event.emplace_back(stream, stream->submitted);
    return event;
}

bool has_passed(const Event& event) {
    LOCKED;
    auto is_done = [](auto& mark) { return mark.first->finished >= mark.second; };
    return std::all_of(event.begin(), event.end(), is_done);
}

void wait_for(const Event& event) {
    std::lock_guard<std::recursive_mutex> working(state.working);
    for (auto [stream, count] : event) {
        while (stream->finished < count) {
            Work work;
            {
                LOCKED;
                work = std::move(stream->queue.front());
                stream->queue.pop_front();
                stream->finished++;
            }
            work();
        }
    }
}

Status synchronize(const char* function, const std::vector<Stream*>& streams) {
    CHECK(outside_capture(function));
    wait_for(record(streams));
    return SUCCESS;
}

Status copy(void* target, const void* source, size_t size, Stream* stream) {
    if (!stream) return INVALID_HANDLE;
    if (overruns(target, size) || overruns(source, size)) return INVALID_VALUE;
    if (!size) return SUCCESS;
    if (stream->capture) {
        submit(stream, captured_copy(target, source, size));
    } else if (allocation_at(target).kind == PAGEABLE) {  // the driver finishes such a copy at once
        wait_for(record({stream}));
        memmove(target, source, size);
    } else if (allocation_at(source).kind == PAGEABLE) {  // and stages this one
        std::string staged((const char*)source, size);
        submit(stream, [=] { memcpy(target, staged.data(), size); });
    } else {
        submit(stream, [=] { memmove(target, source, size); });
    }
    return SUCCESS;
}

Status begin_capture(Stream* stream, bool binds_other_threads) {
    LOCKED;
    if (stream->capture) return CAPTURE_UNSUPPORTED;
    stream->capture = new Graph;
    state.captures[std::this_thread::get_id()] = binds_other_threads;
    return SUCCESS;
}

Graph* end_capture(Stream* stream) {
    std::this_thread::sleep_for(std::chrono::milliseconds(mock_settings.capture_ms));
    LOCKED;
    state.captures.erase(std::this_thread::get_id());
    Graph* graph = stream->capture;
    stream->capture = nullptr;
    return graph;
}

// For tests

extern "C" {

// Returns a log, and empties it.
const char* mock_take_log(const char* name) {
    LOCKED;
    static std::string taken;
    taken = std::move(state.logs[name]);
    state.logs.erase(name);
    return taken.c_str();
}

void mock_fail(const char* function, Status status) {
    LOCKED;
    state.failures[function] = status;
}

// Returns how many there are, of which it gives the first `most`.
size_t mock_allocations(Allocation* out, size_t most) {
    LOCKED;
    size_t count = 0;
    for (auto& [start, allocation] : state.allocations)
        if (count++ < most) *out++ = allocation;
    return count;
}

size_t mock_used_bytes() { return state.used; }

void mock_submit(void* stream, void (*work)()) { submit(stream_of(stream), work); }

}  // extern "C"
