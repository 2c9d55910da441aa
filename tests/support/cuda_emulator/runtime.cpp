// Executes a CUDA kernel on the host, with one fiber per thread, and checks every memory access.
//
// Kernels are compiled with -fsanitize=thread, and the __tsan_ hooks below replace the sanitizer's
// runtime. Two conflicting accesses race unless a barrier shared by both threads separates them, so
// detection does not depend on the schedule.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <vector>

namespace {

constexpr unsigned WARP_SIZE = 32;
constexpr size_t STACK_BYTES = 256 << 10;
constexpr unsigned MAX_SPIN_COUNT = 100000;

struct Access {
    uint32_t launch = 0, block_barrier_count = 0, warp_barrier_count = 0;
    uint16_t block = 0, thread = 0;
};

// Shadow state of 4 bytes. `distant_read` is the earlier reader most distant from the last one.
struct ShadowCell {
    Access write, read, distant_read;
    uint32_t read_only_launch = 0;
    bool is_initialized = false;
};

struct Region {
    uintptr_t start = 0;
    size_t bytes = 0;
    std::vector<ShadowCell> cells;

    bool contains(uintptr_t address, size_t size) const {
        return address >= start && address + size <= start + bytes;
    }
    ShadowCell& get_cell(uintptr_t address) { return cells[(address - start) / 4]; }
};

struct Thread;

struct Barrier {
    std::vector<Thread*> waiting;
    uint32_t generation = 0;
    // Return address of the barrier call, to detect divergent barriers.
    void* call_site = nullptr;
};

struct Warp {
    Barrier sync, shuffle;
    double shuffle_values[2][WARP_SIZE];
};

// For each block, the number of its barriers that happen before the current point.
using VectorClock = std::vector<uint32_t>;

struct Block {
    unsigned index;
    Barrier sync;
    std::vector<Warp> warps;
    std::vector<__int128> memory;
    Region shared;
    // Ordering propagates from a volatile read, through a fence and a barrier, to all threads.
    VectorClock observed_clock, fenced_clock, acquired_clock;
    uint32_t released_generation = 0;
};

struct Thread {
    Block* block;
    unsigned index;
    char* stack;
    bool has_started = false;
    jmp_buf resume;
};

std::map<uintptr_t, Region> allocations;
std::vector<std::unique_ptr<char[]>> stacks;
std::deque<Thread*> run_queue;
Thread* current;
VectorClock published_clock;
jmp_buf scheduler;
uint32_t launch_count = 0;
unsigned grid_size, unfinished_count, spin_count;
void (*kernel)(const unsigned long long*);
unsigned long long arguments[32];
char error_message[400];

[[noreturn]] void abort_launch(const char* message, const char* detail = "") {
    snprintf(error_message, sizeof error_message, "%s in block %u, thread %u%s", message,
             current->block->index, current->index, detail);
    _longjmp(scheduler, 1);
}

void suspend_thread() {
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

// Returns whether this thread arrived last. Released threads are scheduled next, to expose races.
bool wait_at_barrier(Barrier& barrier, size_t count, void* call_site) {
    if (!barrier.waiting.empty() && barrier.call_site != call_site)
        abort_launch("divergent barrier");
    barrier.call_site = call_site;
    if (barrier.waiting.size() + 1 < count) {
        barrier.waiting.push_back(current);
        suspend_thread();
        return false;
    }
    run_queue.insert(run_queue.begin(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
    ++barrier.generation;
    spin_count = 0;
    return true;
}

void merge_clock(VectorClock& target, const VectorClock& other) {
    for (size_t i = 0; i < target.size(); ++i) target[i] = std::max(target[i], other[i]);
}

Warp& get_current_warp() { return current->block->warps[current->index / WARP_SIZE]; }

int get_thread_distance(const Access& a, const Access& b) {
    return a.block != b.block                             ? 3
           : a.thread / WARP_SIZE != b.thread / WARP_SIZE ? 2
                                                          : a.thread != b.thread;
}

bool happens_before(const Access& earlier, const Access& access) {
    if (earlier.launch != access.launch) return true;
    const int thread_distance = get_thread_distance(earlier, access);
    if (thread_distance == 3)
        return earlier.block_barrier_count < current->block->acquired_clock[earlier.block];
    return thread_distance == 0 || earlier.block_barrier_count < access.block_barrier_count ||
           (thread_distance == 1 && earlier.warp_barrier_count < access.warp_barrier_count);
}

Region* find_allocation(uintptr_t address, size_t size) {
    auto match = allocations.upper_bound(address);
    return match != allocations.begin() && (--match)->second.contains(address, size)
               ? &match->second
               : nullptr;
}

// Returns null for the thread's stack and the kernel arguments, which are not checked.
Region* find_region(uintptr_t address, size_t size) {
    if (address - uintptr_t(current->stack) < STACK_BYTES ||
        address - uintptr_t(arguments) < sizeof arguments) {
        return nullptr;
    }
    if (address % std::min<size_t>(size & -size, 8)) abort_launch("misaligned access");
    if (current->block->shared.contains(address, size)) return &current->block->shared;
    if (Region* match = find_allocation(address, size)) return match;
    abort_launch("access out of bounds");
}

enum AccessKind { READ, WRITE, ATOMIC };

void check_access(const void* pointer, size_t size, AccessKind kind) {
    const uintptr_t first = uintptr_t(pointer);
    Region* const region = find_region(first, size);
    if (!region) return;
    const Access access = {launch_count, current->block->sync.generation,
                           get_current_warp().sync.generation, uint16_t(current->block->index),
                           uint16_t(current->index)};
    for (uintptr_t address = first; address < first + size; address += 8) {
        ShadowCell& cell = region->get_cell(address);
        const auto report_fault = [&](const char* message, const Access& other) {
            char detail[200];
            snprintf(
                detail, sizeof detail, ", at word %zu of %zu in %s memory (block %u, thread %u)",
                (address - region->start) / 8, region->bytes / 8,
                region == &current->block->shared ? "shared" : "device", other.block, other.thread);
            abort_launch(message, detail);
        };
        if (kind != WRITE && !cell.is_initialized)
            report_fault("read of uninitialised memory", access);
        if (!happens_before(cell.write, access)) report_fault("race with a write", cell.write);
        if (kind == READ) {
            const bool is_replaced = happens_before(cell.distant_read, access) ||
                                     get_thread_distance(cell.read, access) >=
                                         get_thread_distance(cell.distant_read, access);
            if (is_replaced && !happens_before(cell.read, access)) cell.distant_read = cell.read;
            cell.read = access;
            continue;
        }
        if (cell.read_only_launch == launch_count)
            report_fault("write to memory read by __ldg", access);
        for (const Access& read : {cell.read, cell.distant_read}) {
            if (!happens_before(read, access)) report_fault("race with a read", read);
        }
        if (kind == WRITE) cell.write = access;
        cell.is_initialized = true;
        if (size >= 8) region->get_cell(address + 4).is_initialized = true;
    }
}

void run_thread() {
    kernel(arguments);
    --unfinished_count;
    _longjmp(scheduler, 1);
}

// Runs blocks [first, end) concurrently.
void run_blocks(unsigned first, unsigned end, unsigned block_size, size_t shared_bytes) {
    std::vector<Block> blocks(end - first);
    std::vector<Thread> threads(blocks.size() * block_size);
    while (stacks.size() < threads.size()) stacks.emplace_back(new char[STACK_BYTES]);
    run_queue.clear();
    for (size_t i = 0; i < threads.size(); ++i) {
        Block& block = blocks[i / block_size];
        if (i % block_size == 0) {
            block.index = first + i / block_size;
            block.warps.resize(block_size / WARP_SIZE);
            block.memory.assign(shared_bytes / 16 + 1, -1);
            block.shared = {uintptr_t(block.memory.data()), shared_bytes,
                            std::vector<ShadowCell>(shared_bytes / 4)};
            block.observed_clock = block.fenced_clock = block.acquired_clock =
                VectorClock(grid_size);
        }
        threads[i].block = &block;
        threads[i].index = i % block_size;
        threads[i].stack = stacks[i].get();
        // Alternate the thread order between launches; results must not depend on it.
        launch_count % 2 ? run_queue.push_back(&threads[i]) : run_queue.push_front(&threads[i]);
    }
    unfinished_count = threads.size();
    _setjmp(scheduler);
    if (*error_message) return;
    if (run_queue.empty()) {
        if (unfinished_count)
            snprintf(error_message, sizeof error_message,
                     "deadlock: %u threads are blocked at a barrier", unfinished_count);
        return;
    }
    current = run_queue.front();
    run_queue.pop_front();
    if (current->has_started) _longjmp(current->resume, 1);
    current->has_started = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {current->stack, 0, STACK_BYTES};
    makecontext(&context, run_thread, 0);
    setcontext(&context);
}

}  // namespace

struct EmulatorIndex {
    unsigned x;
};

EmulatorIndex emulator_get_thread_index() { return {current->index}; }
EmulatorIndex emulator_get_block_index() { return {current->block->index}; }
EmulatorIndex emulator_get_grid_size() { return {grid_size}; }
void* emulator_get_shared_memory() { return current->block->memory.data(); }

void __syncthreads() {
    Block& block = *current->block;
    void* const call_site = __builtin_return_address(0);
    if (wait_at_barrier(block.sync, block.warps.size() * WARP_SIZE, call_site))
        merge_clock(block.acquired_clock, block.fenced_clock);
}

void __syncwarp() {
    wait_at_barrier(get_current_warp().sync, WARP_SIZE, __builtin_return_address(0));
}

void __threadfence() {
    Block& block = *current->block;
    merge_clock(block.fenced_clock, block.observed_clock);
    block.released_generation = block.sync.generation;
}

double __shfl_xor_sync(unsigned lanes, double value, int distance) {
    if (lanes != ~0u || unsigned(distance) >= WARP_SIZE) abort_launch("unsupported shuffle");
    Warp& warp = get_current_warp();
    double* const shuffle_values = warp.shuffle_values[warp.shuffle.generation % 2];
    shuffle_values[current->index % WARP_SIZE] = value;
    wait_at_barrier(warp.shuffle, WARP_SIZE, __builtin_return_address(0));
    return shuffle_values[current->index % WARP_SIZE ^ distance];
}

unsigned long long atomicAdd(unsigned long long* address, unsigned long long value) {
    check_access(address, 8, ATOMIC);
    Block& block = *current->block;
    merge_clock(published_clock, block.acquired_clock);
    published_clock[block.index] =
        std::max(published_clock[block.index], block.released_generation);
    return (*address += value) - value;
}

int atomicExch(int* address, int value) {
    check_access(address, 4, ATOMIC);
    std::swap(*address, value);
    return value;
}

void emulator_check_read_only(const void* pointer) {
    Region* const region = find_allocation(uintptr_t(pointer), 4);
    if (!region) abort_launch("__ldg outside device memory");
    ShadowCell& cell = region->get_cell(uintptr_t(pointer));
    if (cell.write.launch == launch_count) abort_launch("__ldg of memory that the kernel writes");
    cell.read_only_launch = launch_count;
}

extern "C" {

void __tsan_init() {}
void __tsan_read1(void* address) { check_access(address, 1, READ); }
void __tsan_read4(void* address) { check_access(address, 4, READ); }
void __tsan_read8(void* address) { check_access(address, 8, READ); }
void __tsan_read16(void* address) { check_access(address, 16, READ); }
void __tsan_read_range(void* address, size_t size) { check_access(address, size, READ); }
void __tsan_write1(void* address) { check_access(address, 1, WRITE); }
void __tsan_write4(void* address) { check_access(address, 4, WRITE); }
void __tsan_write8(void* address) { check_access(address, 8, WRITE); }
void __tsan_write16(void* address) { check_access(address, 16, WRITE); }
void __tsan_write_range(void* address, size_t size) { check_access(address, size, WRITE); }

// The reader may be spinning on another block, so yield to all other threads.
void __tsan_volatile_read8(void* address) {
    check_access(address, 8, ATOMIC);
    if (++spin_count > MAX_SPIN_COUNT) abort_launch("spin limit exceeded");
    run_queue.push_back(current);
    suspend_thread();
    merge_clock(current->block->observed_clock, published_clock);
}

void emulator_allocate(uintptr_t start, size_t bytes) {
    allocations[start] = {start, bytes, std::vector<ShadowCell>(bytes / 4 + 1)};
}

void emulator_release(uintptr_t start) { allocations.erase(start); }

// Marks the range as initialized if `is_write`, and returns whether all of it is initialized.
bool emulator_track_initialization(uintptr_t start, size_t bytes, bool is_write) {
    Region* const region = find_allocation(start, bytes);
    bool is_all_initialized = region;
    for (uintptr_t address = start; region && address < start + bytes; address += 4) {
        is_all_initialized &= region->get_cell(address).is_initialized |= is_write;
    }
    return is_all_initialized;
}

// Returns the error message, which is empty on success.
const char* emulator_launch(void (*entry)(const unsigned long long*),
                            const unsigned long long* words, unsigned argument_count,
                            unsigned block_count, unsigned block_size, size_t shared_bytes,
                            bool is_cooperative) {
    kernel = entry;
    std::copy_n(words, argument_count, arguments);
    ++launch_count;
    *error_message = spin_count = 0;
    published_clock = VectorClock(grid_size = block_count);
    // Only a cooperative launch promises that its blocks run at the same time.
    const unsigned concurrent_block_count = is_cooperative ? block_count : 1;
    for (unsigned first = 0; first < block_count && !*error_message;
         first += concurrent_block_count) {
        run_blocks(first, first + concurrent_block_count, block_size, shared_bytes);
    }
    return error_message;
}
}
