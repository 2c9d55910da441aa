// The step loop of a named method, with its schedules and output averaging.

// Together with the state vector and the output point, this is sufficient to resume a run.
struct StepState {
    u64 step, rows_read, clip_count, reset_count, rescale_count, restart_count;
    double squared_gradient_sum, divergence_threshold, output_weight;
    // The 1-based level at which the next step diverged, or 0.
    i64 diverged_level;

    INLINE void add_counts(const SafeguardCounts& counts) {
        reset_count += counts.reset_count;
        rescale_count += counts.rescale_count;
        restart_count += counts.restart_count;
    }
};

NOINLINE double evaluate_varying_schedule(const Schedule& schedule, u64 t,
                                          double squared_gradient_sum) {
    const double* const parameters = schedule.parameters;
    if (schedule.kind == POWER)
        return parameters[0] * pow(1.0 + double(t) / parameters[2], -parameters[1]);
    if (schedule.kind == ADAPTIVE)
        return parameters[0] / cbrt(parameters[1] + squared_gradient_sum);
    return schedule.sequence[t < u64(schedule.length) ? t : schedule.length - 1];
}

INLINE double evaluate_schedule(const Schedule& schedule, u64 t,
                                double squared_gradient_sum = 0.0) {
    return schedule.kind == CONSTANT ? schedule.parameters[0]
                                     : evaluate_varying_schedule(schedule, t, squared_gradient_sum);
}

INLINE StepBatches get_refresh_batches(u64 t) {
    return {t, int(get_frame().job.refresh_batch_sizes[0]),
            int(get_frame().job.refresh_batch_sizes[1])};
}

INLINE StepBatches get_step_batches(u64 t) {
    const int row_count = int(fmin(fmax(ceil(evaluate_schedule(get_frame().job.batch, t - 1)), 1.0),
                                   double(MAX_BATCH_SIZE)));
    return {t, row_count, row_count};
}

INLINE u64 count_sampled_rows(StepBatches batches) {
    u64 row_count = 0;
    for (int stream_index = 0; stream_index < STREAM_COUNT; ++stream_index) {
        const Stream& stream = get_frame().data.streams[stream_index];
        row_count += get_batch_size(stream, batches.step,
                                    stream.level == 0 ? batches.inner_size : batches.outer_size);
    }
    return row_count;
}

NOINLINE SafeguardCounts update_estimates_noinline(Phase phase, StepBatches batches,
                                                   bool reinitialize) {
    return update_estimates(phase, batches, reinitialize);
}

// If the direction is not finite, reinitializes every estimate from its batch and, if that fails,
// from all rows.
INLINE SafeguardCounts recover_direction(const Memory& m, Phase phase, StepBatches batches) {
    SafeguardCounts counts;
    for (int attempt = 0; attempt < 2 && !is_finite(m.current[SQUARED_NORM_OFFSET]); ++attempt) {
        RunGroup::sync();
        if (attempt == 1) select_full_batch(0, LEVEL_COUNT, batches);
        ++counts.restart_count;
        counts += update_estimates_noinline(phase, batches, true);
    }
    return counts;
}

// The first level with non-finite estimates, or else the level with the largest L1 norm. 1-based.
NOINLINE int find_diverged_level() {
    const Memory m;
    int largest_level = 0;
    double maximum = 0.0;
    for (int level = 0; level < LEVEL_COUNT; ++level) {
        const double l1_norm = reduce_range<RunGroup, Add>(STATE_SIZE, [&](int index) {
            const ElementInfo element = get_element_info(m, index);
            const bool is_estimate = element.level == level &&
                                     element.input_index != LOG_SCALE_MARKER &&
                                     index != OBJECTIVE_OFFSET;
            return is_estimate ? fabs(m.current[index]) : 0.0;
        });
        if (!is_finite(l1_norm)) return level + 1;
        if (l1_norm > maximum) {
            maximum = l1_norm;
            largest_level = level;
        }
    }
    return largest_level + 1;
}

// Updates the clip count and the accumulator of the adaptive schedule.
INLINE void update_batch_statistics(const Memory& m, StepState& step_state) {
    if (HAS_RADIUS && RunGroup::rank() == 0) {
        step_state.clip_count += m.temporaries[CLIP_FLAG] > 0.0;
        m.temporaries[CLIP_FLAG] = 0.0;
    }
    if (IS_ADAPTIVE) {
        step_state.squared_gradient_sum += reduce_range<RunGroup, Add>(STATE_SIZE, [&](int index) {
            return get_element_info(m, index).input_index >= 0 ? m.scratch[index] * m.scratch[index]
                                                               : 0.0;
        });
    }
}

INLINE void update_output(const Memory& m, StepState& step_state, double* output, double step) {
    const Job& job = get_frame().job;
    if (job.output == WEIGHTED) {
        step_state.output_weight = step_state.output_weight * (1.0 - 0.5 * job.mu * step) + 1.0;
        const double weight = 1.0 / step_state.output_weight;
        if (is_output_writer())
            FOR_EACH(RunGroup, i, DIMENSION) output[i] += weight * (m.current[i] - output[i]);
    } else if (job.output == UNIFORM && is_output_writer()) {
        const u64 bits =
            get_random_bits(get_stream_key(job.seed, OUTPUT_STREAM), step_state.step, 0);
        if (__umul64hi(bits, step_state.step) == 0)
            FOR_EACH(RunGroup, i, DIMENSION) output[i] = m.current[i];
    }
}

INLINE StepBatches start_run(const Memory& m, StepState& step_state, double* output,
                             const double* x0) {
    const StepBatches batches = get_refresh_batches(0);
    initialize_state(m, x0);
    if (is_output_writer())
        FOR_EACH(RunGroup, i, DIMENSION) output[i] = x0[i];
    step_state.rows_read = count_sampled_rows(batches);
    step_state.add_counts(update_estimates_noinline(STARTING, batches, false));
    step_state.add_counts(recover_direction(m, STARTING, batches));
    if (!is_finite(m.current[SQUARED_NORM_OFFSET])) {
        step_state.diverged_level = find_diverged_level();
        return batches;
    }
    update_batch_statistics(m, step_state);
    step_state.clip_count = 0;
    const double step = evaluate_schedule(get_frame().job.step, 0, step_state.squared_gradient_sum);
    const double x0_squared_norm =
        reduce_range<RunGroup, Add>(DIMENSION, [&](int i) { return x0[i] * x0[i]; });
    step_state.divergence_threshold =
        DIVERGENCE_FACTOR * DIVERGENCE_FACTOR *
        fmax(fmax(x0_squared_norm, step * step * m.current[SQUARED_NORM_OFFSET]), 1.0);
    return batches;
}

// On divergence, the state is restored to that of the last accepted step.
INLINE StepBatches take_step(const Memory& m, StepState& step_state, double* output) {
    const Job& job = get_frame().job;
    const u64 t = step_state.step + 1;
    const double step = evaluate_schedule(job.step, t - 1, step_state.squared_gradient_sum);
    if (RunGroup::rank() == 0) {
        const double beta = job.beta.kind == ADAPTIVE
                                ? fmin(job.beta.parameters[2] * step * step, 1.0)
                                : evaluate_schedule(job.beta, t - 1);
        m.temporaries[STEP] = step;
        m.temporaries[BETA] = beta;
        m.temporaries[ONE_MINUS_BETA] = 1.0 - beta;
    }
    // Copying instead of swapping keeps every address a compile-time constant.
    FOR_EACH(RunGroup, index, STATE_SIZE) m.previous[index] = m.current[index];
    RunGroup::sync();
    const bool is_refresh = HAS_REFRESH && t % job.period == 0;
    const StepBatches batches = is_refresh ? get_refresh_batches(t) : get_step_batches(t);
    take_proximal_step();
    SafeguardCounts counts = update_estimates(is_refresh ? REFRESHING : STEPPING, batches, false);
    const auto is_step_bounded = [&] {
        return step * step * m.current[SQUARED_NORM_OFFSET] <= step_state.divergence_threshold;
    };
    if (!is_step_bounded()) {
        counts += recover_direction(m, REFRESHING, batches);
        if (!is_finite(m.current[SQUARED_NORM_OFFSET]) || !is_step_bounded()) {
            step_state.diverged_level = find_diverged_level();
            RunGroup::sync();
            FOR_EACH(RunGroup, index, STATE_SIZE) m.current[index] = m.previous[index];
            return batches;
        }
    }
    step_state.step = t;
    step_state.rows_read += count_sampled_rows(batches);
    step_state.add_counts(counts);
    update_batch_statistics(m, step_state);
    update_output(m, step_state, output, step);
    return batches;
}

// A study records the output point or the state. A history record is (rows read, objective,
// gradient norm).
constexpr int RECORD_SIZE = RECORDS_STATES ? STATE_SIZE : RECORDS_POINTS ? DIMENSION : 3;

NOINLINE void write_record(double* destination, const double* output, StepBatches batches,
                           u64 rows_read) {
    const Memory m;
    if (RECORDS_STATES || RECORDS_POINTS) {
        const double* const source =
            RECORDS_STATES || get_frame().job.output == LAST ? m.current : output;
        if (is_output_writer())
            FOR_EACH(RunGroup, i, RECORD_SIZE) destination[i] = source[i];
        return;
    }
    RunGroup::sync();
    compute_estimate(OBJECTIVE, LEVEL_COUNT - 1, get_batch(LEVEL_COUNT - 1, batches));
    const double penalty = compute_penalty();
    if (RunGroup::rank() == 0) {
        if (is_output_writer()) {
            destination[0] = double(rows_read);
            destination[1] = m.current[OBJECTIVE_OFFSET] + penalty;
            destination[2] = sqrt(m.current[SQUARED_NORM_OFFSET]);
        }
        m.current[OBJECTIVE_OFFSET] = 0.0;
    }
    RunGroup::sync();
}

// Advances each run toward the last of the increasing `record_steps`, and writes a record at each.
// Returns after `max_step_count` steps or `max_row_count` rows. If `is_start` is nonzero, each run
// is first initialized from its row of `x0`.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, BLOCKS_PER_MULTIPROCESSOR)
    run(const LaunchData* launch_data, StepState* step_states, double* states, const double* x0,
        i64 is_start, const u64* record_steps, i64 record_count, double* records,
        i64 max_step_count, i64 max_row_count) {
    initialize_frame(launch_data, get_run_index());
    const Memory m;
    double* const saved_state = states + get_run_index() * (STATE_SIZE + DIMENSION);
    double* const output = saved_state + STATE_SIZE;
    records += get_run_index() * record_count * RECORD_SIZE;
    if (RunGroup::rank() == 0) {
        m.temporaries[RADIUS] = get_frame().job.radius;
        m.temporaries[CLIP_FLAG] = 0.0;
    }
    StepState step_state = {};
    if (is_start) {
        const StepBatches batches =
            start_run(m, step_state, output, x0 + get_run_index() * DIMENSION);
        if (record_steps[0] == 0 && !step_state.diverged_level)
            write_record(records, output, batches, step_state.rows_read);
    } else {
        step_state = step_states[get_run_index()];
        FOR_EACH(RunGroup, index, STATE_SIZE) m.current[index] = saved_state[index];
    }
    RunGroup::sync();

    i64 record_index = 0;
    for (i64 upper_index = record_count; record_index < upper_index;) {
        const i64 middle = (record_index + upper_index) / 2;
        if (record_steps[middle] <= step_state.step) {
            record_index = middle + 1;
        } else {
            upper_index = middle;
        }
    }
    const u64 last_step = step_state.step + max_step_count;
    const u64 max_rows_read = step_state.rows_read + max_row_count;
    while (record_index < record_count && !step_state.diverged_level &&
           step_state.step < last_step && step_state.rows_read <= max_rows_read) {
        const u64 next_record_step = __ldg(record_steps + record_index);
        const StepBatches batches = take_step(m, step_state, output);
        if (step_state.step == next_record_step)
            write_record(records + record_index++ * RECORD_SIZE, output, batches,
                         step_state.rows_read);
    }

    // All blocks must finish reading the saved state before it is overwritten.
    GroupSelector<IS_COOPERATIVE>::Threads::sync();
    if (is_output_writer()) {
        FOR_EACH(RunGroup, index, STATE_SIZE) saved_state[index] = m.current[index];
        if (RunGroup::rank() == 0) step_states[get_run_index()] = step_state;
    }
}
