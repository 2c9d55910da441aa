// Thread groups that cooperate on one vector. Element i is assigned to rank i % size.
//
// All threads of a block must call `sync` and `all_reduce` in the same order. The generator defines
// BLOCK_SIZE.

using i64 = long long;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define NOINLINE __device__ __noinline__
#define FOR_EACH(Threads, i, count) for (int i = Threads::rank(); i < (count); i += Threads::size())

constexpr int WARP_SIZE = 32;
constexpr unsigned FULL_WARP_MASK = 0xffffffffu;
// Maximum number of values in one `all_reduce` call.
constexpr int MAX_REDUCED_COUNT = 3;
constexpr double MAX_DOUBLE = 1.7976931348623157e308;

INLINE double infinity() { return __longlong_as_double(0x7ff0000000000000LL); }
INLINE double not_a_number() { return __longlong_as_double(0x7ff8000000000000LL); }
INLINE bool is_finite(double x) { return fabs(x) <= MAX_DOUBLE; }

struct Add {
    static INLINE double get_identity() { return 0.0; }
    // __dadd_rn prevents FMA contraction, which would round differently in each lane.
    static INLINE double apply(double a, double b) { return __dadd_rn(a, b); }
};

struct Max {
    static INLINE double get_identity() { return -infinity(); }
    static INLINE double apply(double a, double b) { return fmax(a, b); }
};

// Grid barrier state of a cooperative launch, zero-initialized in device memory.
struct GridMemory {
    u64 arrival_count;
    // Isolates the polled counter on one cache line.
    u64 padding[15];
    // Followed by MAX_REDUCED_COUNT doubles for each block.
};

// Stored at the start of a block's shared memory.
struct SyncState {
    GridMemory* grid;
    u64 target_arrival_count;
    double warp_values[BLOCK_SIZE / WARP_SIZE][MAX_REDUCED_COUNT];
};

extern __shared__ __align__(16) unsigned char shared_memory[];

INLINE SyncState& get_sync_state() { return *reinterpret_cast<SyncState*>(shared_memory); }

// N consecutive threads of a block, where N is a power of two.
template <int N>
struct Group {
    static INLINE int rank() { return threadIdx.x % N; }
    static INLINE int size() { return N; }

    static INLINE void sync() {
        if (N > WARP_SIZE) {
            __syncthreads();
        } else if (N > 1) {
            __syncwarp();
        }
    }

    // Every thread receives a bit-identical result. This is not a memory barrier.
    template <class Op, int K>
    static INLINE void all_reduce(double (&values)[K]) {
        static_assert(K <= MAX_REDUCED_COUNT, "K exceeds MAX_REDUCED_COUNT");
#pragma unroll
        for (int distance = 1; distance < (N < WARP_SIZE ? N : WARP_SIZE); distance *= 2) {
#pragma unroll
            for (int k = 0; k < K; ++k) {
                values[k] =
                    Op::apply(values[k], __shfl_xor_sync(FULL_WARP_MASK, values[k], distance));
            }
        }
        if constexpr (N > WARP_SIZE) {
            auto& warp_values = get_sync_state().warp_values;
            if (threadIdx.x % WARP_SIZE == 0) {
#pragma unroll
                for (int k = 0; k < K; ++k) warp_values[threadIdx.x / WARP_SIZE][k] = values[k];
            }
            __syncthreads();
            const int warp = threadIdx.x / N * (N / WARP_SIZE) + threadIdx.x % (N / WARP_SIZE);
#pragma unroll
            for (int k = 0; k < K; ++k) values[k] = warp_values[warp][k];
            __syncthreads();
            Group<N / WARP_SIZE>::template all_reduce<Op>(values);
        }
    }
};

using Block = Group<BLOCK_SIZE>;

// All threads of a cooperative launch.
struct Grid {
    static INLINE int rank() { return blockIdx.x * BLOCK_SIZE + threadIdx.x; }
    static INLINE int size() { return gridDim.x * BLOCK_SIZE; }

    // Must precede the other calls. All launches that use `memory` must have the same grid size.
    static INLINE void attach(GridMemory* memory) {
        if (threadIdx.x == 0) {
            // Other blocks may already wait at the first barrier, but none can have passed it.
            const u64 arrival_count = *static_cast<volatile u64*>(&memory->arrival_count);
            get_sync_state().grid = memory;
            get_sync_state().target_arrival_count = arrival_count - arrival_count % gridDim.x;
        }
        __syncthreads();
    }

    static INLINE void sync() {
        __syncthreads();
        if (threadIdx.x == 0) {
            u64* const arrival_count = &get_sync_state().grid->arrival_count;
            const u64 target_arrival_count = get_sync_state().target_arrival_count += gridDim.x;
            __threadfence();
            atomicAdd(arrival_count, 1ULL);
            while (*static_cast<volatile u64*>(arrival_count) < target_arrival_count) {
            }
            __threadfence();
        }
        __syncthreads();
    }

    template <class Op, int K>
    static INLINE void all_reduce(double (&values)[K]) {
        double* const block_values = reinterpret_cast<double*>(get_sync_state().grid + 1);
        Block::all_reduce<Op>(values);
        if (threadIdx.x == 0) {
#pragma unroll
            for (int k = 0; k < K; ++k) block_values[blockIdx.x * K + k] = values[k];
        }
        sync();
#pragma unroll
        for (int k = 0; k < K; ++k) {
            values[k] = Op::get_identity();
            FOR_EACH(Block, block, int(gridDim.x)) {
                values[k] = Op::apply(values[k], block_values[block * K + k]);
            }
        }
        Block::all_reduce<Op>(values);
        sync();
    }
};

template <bool IS_GRID>
struct GroupSelector {
    using Threads = Block;
};

template <>
struct GroupSelector<true> {
    using Threads = Grid;
};

template <class Threads, class Op>
INLINE double reduce_value(double value) {
    double values[1] = {value};
    Threads::template all_reduce<Op>(values);
    return values[0];
}

// Reduces term(0), ..., term(count - 1) with `Op`.
template <class Threads, class Op, class Term>
INLINE double reduce_range(int count, Term term) {
    double value = Op::get_identity();
    FOR_EACH(Threads, i, count) value = Op::apply(value, term(i));
    return reduce_value<Threads, Op>(value);
}

// Does not short-circuit, so `predicate` may have side effects.
template <class Threads, class Predicate>
INLINE bool any_of(int count, Predicate predicate) {
    return reduce_range<Threads, Add>(count, [&](int i) { return predicate(i) ? 1.0 : 0.0; }) > 0.0;
}
