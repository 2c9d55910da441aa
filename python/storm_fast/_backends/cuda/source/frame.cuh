// Launch arguments and memory layout. `structs.py` mirrors these structs.

enum ScheduleKind { CONSTANT, POWER, SEQUENCE, ADAPTIVE };
enum OutputKind { LAST, WEIGHTED, UNIFORM };

struct Schedule {
    i64 kind;
    double parameters[3];
    const double* sequence;
    i64 length;
};

// The row samples of one dataset at one level.
struct Stream {
    i64 level, row_count;
    const double* weights;
    const double* cumulative_weights;
    // In a replay, step t reads replay_indices[replay_offsets[t] .. replay_offsets[t + 1]].
    const i64* replay_indices;
    const i64* replay_offsets;
};

// The columns and sample streams of a run.
struct RunData {
    const void* columns[FIELD_COUNT > 0 ? FIELD_COUNT : 1];
    const void* fresh_columns[FIELD_COUNT > 0 ? FIELD_COUNT : 1];
    Stream streams[STREAM_COUNT > 0 ? STREAM_COUNT : 1];
};

// One run's settings.
struct Job {
    u64 seed;
    Schedule step, beta, batch;
    // Batch sizes that initialize or refresh the innermost level and the outer levels. 0 selects
    // all rows.
    i64 refresh_batch_sizes[2];
    // How many rows of the innermost refresh batch are used for values and for Jacobians.
    i64 split_batch_sizes[2];
    u64 period;
    double radius;
    i64 output;
    double mu;
    const double* constants;
    const RunData* data;
    // Row `replaced_row` is read from row `fresh_row` of `fresh_columns`. -1 disables this.
    i64 replaced_row, fresh_row;
};

// Pointers shared by all runs of a launch.
struct LaunchData {
    const Job* jobs;
    const int* tables;
    double* run_group_memory;
    double* block_memory;
    GridMemory* grid;
};

// Per-block copy of the launch arguments, in shared memory.
struct Frame {
    SyncState sync_state;
    LaunchData launch_data;
    Job job;
    RunData data;
    u64 keys[STREAM_COUNT > 0 ? STREAM_COUNT : 1];
    // 1 + the step at which a safeguard switched the level to the full batch.
    u64 full_batch_step[LEVEL_COUNT];
};

static_assert(sizeof(Frame) == FRAME_BYTES, "sizeof(Frame) differs from its size in structs.py");

INLINE Frame& get_frame() { return *reinterpret_cast<Frame*>(shared_memory); }

// The threads that share one copy of a run's state. With IS_COOPERATIVE, all blocks execute one run
// and partition its rows, and each block stores a copy of the state if it fits in shared memory.
// Otherwise each block executes a separate run.
using RunGroup = GroupSelector<RUN_GROUP_IS_GRID>::Threads;

INLINE i64 get_run_index() { return IS_COOPERATIVE ? 0 : blockIdx.x; }
// Whether this thread's run group writes the run's results.
INLINE bool is_output_writer() { return !IS_COOPERATIVE || RUN_GROUP_IS_GRID || blockIdx.x == 0; }

template <int SPACE, i64 OFFSET>
INLINE double* get_buffer() {
    if (SPACE == SHARED) return reinterpret_cast<double*>(shared_memory) + OFFSET;
    if (SPACE == PER_JOB) return const_cast<double*>(get_frame().job.constants);
    if (SPACE == PER_BLOCK)
        return get_frame().launch_data.block_memory + blockIdx.x * BLOCK_MEMORY_SIZE + OFFSET;
    return get_frame().launch_data.run_group_memory +
           (RUN_GROUP_IS_GRID ? 0 : blockIdx.x) * RUN_GROUP_MEMORY_SIZE + OFFSET;
}

// Buffer addresses. The compiler eliminates the members that a function does not use.
struct Memory {
    // The operand spaces of a plan.
    double* const current = get_buffer<CURRENT_SPACE, CURRENT_OFFSET>();
    double* const previous = get_buffer<PREVIOUS_SPACE, PREVIOUS_OFFSET>();
    double* const scratch = get_buffer<SCRATCH_SPACE, SCRATCH_OFFSET>();
    double* const constants = get_buffer<CONSTANTS_SPACE, CONSTANTS_OFFSET>();
    double* const temporaries = get_buffer<TEMPORARIES_SPACE, TEMPORARIES_OFFSET>();
    // Buffers of a row pass: per-row vectors, per-warp sums and per-block sums.
    double* const row_values = get_buffer<ROW_VALUES_SPACE, ROW_VALUES_OFFSET>();
    double* const partial_sums = get_buffer<PARTIAL_SUMS_SPACE, PARTIAL_SUMS_OFFSET>();
    double* const sums = get_buffer<SUMS_SPACE, SUMS_OFFSET>();
    // For each state element: whether that mean failed a domain check.
    int* const violation_mask =
        reinterpret_cast<int*>(get_buffer<VIOLATION_MASK_SPACE, VIOLATION_MASK_OFFSET>());
    const int* const tables = get_frame().launch_data.tables;
};

// Indices of the first elements of `temporaries`.
enum StepParameter { STEP, BETA, ONE_MINUS_BETA, RADIUS, CLIP_FLAG };

INLINE u64 mix_bits(u64 z) {
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
    return z ^ (z >> 31);
}

// The counter-based generator. It must match the Rust engine bit for bit.
constexpr u64 GOLDEN_GAMMA = 0x9E3779B97F4A7C15ULL;
constexpr u64 STEP_STRIDE = 0xD1342543DE82EF95ULL;

INLINE u64 get_stream_key(u64 seed, u64 stream) {
    return mix_bits(mix_bits(seed + GOLDEN_GAMMA) + (stream + 1) * GOLDEN_GAMMA);
}

INLINE u64 get_random_bits(u64 key, u64 step, u64 slot) {
    return mix_bits(key + step * STEP_STRIDE + slot * GOLDEN_GAMMA);
}

template <class T>
INLINE void copy_by_block(T& destination, const T* source) {
    FOR_EACH(Block, i, int(sizeof(T) / sizeof(u64))) {
        memcpy(reinterpret_cast<u64*>(&destination) + i, reinterpret_cast<const u64*>(source) + i,
               sizeof(u64));
    }
}

// Must be called first by every kernel that uses the frame.
INLINE void initialize_frame(const LaunchData* launch_data, i64 job_index) {
    Frame& frame = get_frame();
    copy_by_block(frame.launch_data, launch_data);
    copy_by_block(frame.job, launch_data->jobs + job_index);
    copy_by_block(frame.data, launch_data->jobs[job_index].data);
    FOR_EACH(Block, level, LEVEL_COUNT) frame.full_batch_step[level] = 0;
    __syncthreads();
    FOR_EACH(Block, stream, STREAM_COUNT)
        frame.keys[stream] = get_stream_key(frame.job.seed, stream);
    if (CONSTANTS_SPACE == SHARED) {
        const Memory m;
        FOR_EACH(Block, i, CONSTANT_COUNT) m.constants[i] = frame.job.constants[i];
    }
    if (IS_COOPERATIVE) Grid::attach(frame.launch_data.grid);
    __syncthreads();
}
