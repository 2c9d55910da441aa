// A pass over a batch. A row group of G threads processes one row at a time, so that its loads
// coalesce.
//
// The summation order depends only on the launch configuration, so results are reproducible bit for
// bit.

// The rows of one level: `count` samples of `step`, or all rows if `count` is 0. A sampled or
// replayed batch is truncated to `max_row_count` rows.
struct Batch {
    u64 step;
    int count;
    int max_row_count;
};

// A row is stored in registers if each thread has at most this many of its elements.
constexpr int MAX_REGISTER_SLOTS = 20;
constexpr int PREFETCH_BYTES = 64;

INLINE i64 get_batch_size(const Stream& stream, u64 step, int count) {
    if (count == 0) return stream.row_count;
    return stream.replay_indices
               ? __ldg(stream.replay_offsets + step + 1) - __ldg(stream.replay_offsets + step)
               : count;
}

// Inverse-CDF sampling: the first row whose cumulative weight exceeds a uniform variate.
INLINE i64 sample_weighted_row(const Stream& stream, u64 bits) {
    const double target = double(bits >> 11) * 0x1p-53;
    i64 low = 0, high = stream.row_count - 1;
    while (low < high) {
        const i64 middle = (low + high) / 2;
        if (__ldg(stream.cumulative_weights + middle) <= target) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

template <int STREAM, bool HAS_WEIGHTS>
struct BatchRows {
    const Stream& stream = get_frame().data.streams[STREAM];
    const bool is_full_batch;
    const u64 step;
    const i64* replay_indices = nullptr;
    i64 count;

    INLINE explicit BatchRows(Batch batch) : is_full_batch(batch.count == 0), step(batch.step) {
        count = get_batch_size(stream, step, batch.count);
        if (!is_full_batch && count > batch.max_row_count) count = batch.max_row_count;
        if (!is_full_batch && stream.replay_indices)
            replay_indices = stream.replay_indices + __ldg(stream.replay_offsets + step);
    }

    INLINE i64 sample_row(u64 sample_step, i64 slot) const {
        const u64 bits = get_random_bits(get_frame().keys[STREAM], sample_step, slot);
        return HAS_WEIGHTS ? sample_weighted_row(stream, bits)
                           : i64(__umul64hi(bits, stream.row_count));
    }

    // Returns -1 if `slot` is past the end of the batch.
    INLINE i64 get_row_index(i64 slot) const {
        if (slot >= count) return -1;
        return is_full_batch    ? slot
               : replay_indices ? __ldg(replay_indices + slot)
                                : sample_row(step, slot);
    }
};

// WIDTH values of each row of a column or, if LIMIT is nonzero, an index below LIMIT.
template <class Stored, int FIELD_INDEX, i64 STRIDE, int ELEMENT_COUNT, int LIMIT, bool IS_COUPLED>
struct Field {
    using Type = Stored;
    static constexpr int WIDTH = ELEMENT_COUNT;

    static INLINE const Stored* get_row_address(i64 row) {
        const Frame& frame = get_frame();
        if (IS_COUPLED && row == frame.job.replaced_row) {
            return static_cast<const Stored*>(frame.data.fresh_columns[FIELD_INDEX]) +
                   frame.job.fresh_row * STRIDE;
        }
        return static_cast<const Stored*>(frame.data.columns[FIELD_INDEX]) + row * STRIDE;
    }

    static INLINE double load_value(i64 row, int j) { return __ldg(get_row_address(row) + j); }

    // Clamped, because the caller can modify the array after validation.
    static INLINE int load_index(i64 row) {
        return int(fmin(fmax(load_value(row, 0), 0.0), LIMIT - 1.0));
    }

    template <int G>
    static INLINE void prefetch(i64 row) {
        constexpr int LAST_OFFSET = (WIDTH - 1) * int(sizeof(Stored));
        if (WIDTH > MAX_REGISTER_SLOTS * G) return;
        const char* const start = reinterpret_cast<const char*>(get_row_address(row));
        FOR_EACH(Group<G>, chunk, (LAST_OFFSET + PREFETCH_BYTES - 1) / PREFETCH_BYTES + 1) {
            const int offset = chunk * PREFETCH_BYTES;
            asm("prefetch.L2 [%0];" ::"l"(start + (offset < LAST_OFFSET ? offset : LAST_OFFSET)));
        }
    }
};

// One row of a field, distributed over a row group. Rank r has elements r, r + G, r + 2G, ...
template <class F, int G>
struct Row {
    static constexpr int SLOT_COUNT = (F::WIDTH + G - 1) / G;
    static constexpr bool IS_IN_REGISTERS = SLOT_COUNT <= MAX_REGISTER_SLOTS;
    const typename F::Type* const start;
    typename F::Type registers[IS_IN_REGISTERS ? SLOT_COUNT : 1];

    static INLINE bool has_slot(int slot) {
        return (slot + 1) * G <= F::WIDTH || slot * G + Group<G>::rank() < F::WIDTH;
    }

    INLINE explicit Row(i64 row) : start(F::get_row_address(row)) {
        if constexpr (IS_IN_REGISTERS) {
#pragma unroll
            for (int slot = 0; slot < SLOT_COUNT; ++slot) {
                registers[slot] = has_slot(slot) ? __ldg(start + slot * G + Group<G>::rank()) : 0;
            }
        }
    }

    INLINE double dot(const double* weights) const {
        double sum = 0.0;
        if constexpr (IS_IN_REGISTERS) {
#pragma unroll
            for (int slot = 0; slot < SLOT_COUNT; ++slot) {
                if (has_slot(slot)) sum += registers[slot] * weights[slot * G + Group<G>::rank()];
            }
        } else {
#pragma unroll 8
            FOR_EACH(Group<G>, j, F::WIDTH) sum += __ldg(start + j) * weights[j];
        }
        return reduce_value<Group<G>, Add>(sum);
    }
};

// The number of blocks that partition `count` rows. Returns 0 if every block processes all rows,
// which saves two grid barriers.
template <int G>
INLINE int get_active_block_count(i64 count) {
    constexpr int ROW_GROUP_COUNT = BLOCK_SIZE / G;
    if (!IS_COOPERATIVE || (!RUN_GROUP_IS_GRID && count <= 2 * ROW_GROUP_COUNT)) return 0;
    const i64 required_count = (count + ROW_GROUP_COUNT - 1) / ROW_GROUP_COUNT;
    return required_count < gridDim.x ? int(required_count) : int(gridDim.x);
}

// Calls body(row, weight, is_active). All threads of a block make the same number of calls, so
// `body` may contain barriers.
template <int G, int STREAM, bool HAS_WEIGHTS, class Prefetch, class Body>
INLINE void for_each_row(const BatchRows<STREAM, HAS_WEIGHTS>& rows, int block_count,
                         Prefetch prefetch, Body body) {
    constexpr int ROW_GROUP_COUNT = BLOCK_SIZE / G;
    const int row_group = threadIdx.x / G, start = block_count ? blockIdx.x * ROW_GROUP_COUNT : 0;
    const int stride = block_count ? block_count * ROW_GROUP_COUNT : ROW_GROUP_COUNT;
    const double uniform_weight = 1.0 / double(rows.count);
    i64 row = rows.get_row_index(start + row_group);
#pragma unroll 1
    for (i64 first = start; first < rows.count; first += stride) {
        const i64 next_row = rows.get_row_index(first + stride + row_group);
        if (IS_COOPERATIVE && next_row >= 0) prefetch(next_row);
        const bool is_weighted = HAS_WEIGHTS && rows.is_full_batch && row >= 0;
        const double weight = is_weighted ? __ldg(rows.stream.weights + row) : uniform_weight;
        // A zero-weight row is inactive, because 0 times an overflowed value is NaN.
        body(row < 0 ? 0 : row, weight, row >= 0 && weight > 0.0);
        row = next_row;
    }
    // Prefetch the next step's first rows during this step's reduction.
    if (IS_COOPERATIVE && !HAS_WEIGHTS && !rows.is_full_batch && !rows.replay_indices &&
        start + row_group < rows.count) {
        prefetch(rows.sample_row(rows.step + 1, start + row_group));
    }
}

// Per-row-group accumulators of shape (GROUP_COUNT, ELEMENT_COUNT, WIDTH), in registers.
template <int G, int GROUP_COUNT, int ELEMENT_COUNT, int WIDTH>
struct RegisterSums {
    static constexpr int SLOT_COUNT = (WIDTH + G - 1) / G;
    double registers[GROUP_COUNT * ELEMENT_COUNT][SLOT_COUNT] = {};

    // Adds term(element, slot, j) to each accumulator of `group`. Does nothing if `group` is -1.
    template <class Term>
    INLINE void add(int group, Term term) {
#pragma unroll
        for (int sum_row = 0; sum_row < GROUP_COUNT * ELEMENT_COUNT; ++sum_row) {
#pragma unroll
            for (int slot = 0; slot < SLOT_COUNT; ++slot) {
                const int j = slot * G + Group<G>::rank();
                if (group == sum_row / ELEMENT_COUNT && ((slot + 1) * G <= WIDTH || j < WIDTH)) {
                    registers[sum_row][slot] += term(sum_row % ELEMENT_COUNT, slot, j);
                }
            }
        }
    }

    // Reduces over the row groups of a warp. Each warp, or each row group if that is larger, stores
    // its result at a multiple of `pitch`.
    INLINE void store_partial_sums(double* destination, int pitch) {
        constexpr int PARTITION_SIZE = G < WARP_SIZE ? WARP_SIZE : G;
#pragma unroll
        for (int sum_row = 0; sum_row < GROUP_COUNT * ELEMENT_COUNT; ++sum_row) {
#pragma unroll
            for (int slot = 0; slot < SLOT_COUNT; ++slot) {
                double sum = registers[sum_row][slot];
#pragma unroll
                for (int distance = G; distance < WARP_SIZE; distance *= 2) {
                    sum += __shfl_xor_sync(FULL_WARP_MASK, sum, distance);
                }
                const int j = slot * G + Group<G>::rank();
                if (threadIdx.x % PARTITION_SIZE < G && j < WIDTH) {
                    destination[threadIdx.x / PARTITION_SIZE * pitch + sum_row * WIDTH + j] = sum;
                }
            }
        }
    }
};

template <int PARTITION_COUNT>
INLINE void add_partial_sums(const Memory& m, int size) {
    Block::sync();
    FOR_EACH(Block, i, size)
        m.sums[i] = sum_sequentially(
            PARTITION_COUNT, [&](int partition) { return m.partial_sums[partition * size + i]; });
}

// Initializes sums[first .. end] for `accumulate_tile`.
template <class Op>
INLINE void clear_sums(const Memory& m, int block_count, int first, int end) {
    if (block_count == 0 || int(blockIdx.x) < block_count)
        FOR_EACH(Block, i, end - first) m.sums[first + i] = Op::get_identity();
}

// Accumulates sums that do not fit in registers. Each row group has stored its row index, group
// index and ELEMENT_COUNT values in `tile`, with stride `pitch`. Each thread reduces a subset of
// the sums over all of those rows.
template <class Op, int G, int ELEMENT_COUNT, int WIDTH, class OuterFactor>
INLINE void accumulate_tile(double* sums, const double* tile, int pitch, OuterFactor outer_factor) {
    constexpr int SUMS_PER_GROUP = ELEMENT_COUNT * WIDTH;
    Block::sync();
    FOR_EACH(Block, i, SUMS_PER_GROUP) {
        int current_group = -1;
        double sum = 0.0;
#pragma unroll 4
        for (int row_group = 0; row_group < BLOCK_SIZE / G; ++row_group) {
            const double* const row_data = tile + row_group * pitch;
            const double term = row_data[2 + i / WIDTH] * outer_factor(i64(row_data[0]), i % WIDTH);
            const int group = int(row_data[1]);
            if (group < 0) continue;
            if (group != current_group) {
                if (current_group >= 0) sums[current_group * SUMS_PER_GROUP + i] = sum;
                current_group = group;
                sum = sums[current_group * SUMS_PER_GROUP + i];
            }
            sum = Op::apply(sum, term);
        }
        if (current_group >= 0) sums[current_group * SUMS_PER_GROUP + i] = sum;
    }
    Block::sync();
}

// Reduces the sums of the blocks that partitioned a pass, and returns the address of the totals.
template <class Op, int SIZE>
INLINE const double* reduce_across_blocks(const Memory& m, int block_count) {
    Block::sync();
    if (block_count == 0) return m.sums;
    double* const published_sums = get_frame().launch_data.block_memory + PUBLISHED_SUMS_OFFSET;
    double* const totals = get_frame().launch_data.block_memory + gridDim.x * BLOCK_MEMORY_SIZE;
    if (SUMS_SPACE == SHARED && int(blockIdx.x) < block_count) {
        FOR_EACH(Block, i, SIZE) published_sums[blockIdx.x * BLOCK_MEMORY_SIZE + i] = m.sums[i];
    }
    Grid::sync();
    // With few sums, one warp per sum hides memory latency. With many, loads coalesce.
    constexpr int N = SIZE <= 4096 ? WARP_SIZE : SIZE <= 32768 ? 4 : 1;
    for (int first = blockIdx.x * (BLOCK_SIZE / N); first < SIZE; first += Grid::size() / N) {
        const int i = first + threadIdx.x / N;
        const double total = reduce_range<Group<N>, Op>(i < SIZE ? block_count : 0, [&](int block) {
            return published_sums[block * BLOCK_MEMORY_SIZE + i];
        });
        if (i < SIZE && Group<N>::rank() == 0) totals[i] = total;
    }
    Grid::sync();
    if (RUN_GROUP_IS_GRID) return totals;
    FOR_EACH(Block, i, SIZE) m.sums[i] = totals[i];
    Block::sync();
    return m.sums;
}
