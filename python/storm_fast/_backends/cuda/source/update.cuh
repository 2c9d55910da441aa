// Updates the estimates of all levels and applies the safeguards, as the Rust engine does.
//
// The generated plans precede this file. Like them, each function here requires a synchronized run
// group on entry and leaves it synchronized.

// Batch sizes of a step, for the innermost level and the outer levels. 0 selects all rows.
struct StepBatches {
    u64 step;
    int inner_size, outer_size;
};

enum Phase { STARTING, REFRESHING, STEPPING };

// Activation count of each safeguard.
struct SafeguardCounts {
    int reset_count = 0, rescale_count = 0, restart_count = 0;

    INLINE void operator+=(const SafeguardCounts& other) {
        reset_count += other.reset_count;
        rescale_count += other.rescale_count;
        restart_count += other.restart_count;
    }
};

INLINE Batch get_batch(int level, StepBatches batches, int max_row_count = MAX_BATCH_SIZE) {
    const bool is_full_batch = get_frame().full_batch_step[level] == batches.step + 1;
    return {batches.step,
            is_full_batch ? 0
            : level == 0  ? batches.inner_size
                          : batches.outer_size,
            max_row_count};
}

INLINE void select_full_batch(int first_level, int level_count, StepBatches batches) {
    Block::sync();
    FOR_EACH(Block, i, level_count) get_frame().full_batch_step[first_level + i] = batches.step + 1;
    Block::sync();
}

// `tables` begins with one of these for each state element.
struct ElementInfo {
    // -1 if the element belongs to no level.
    int level;
    // State index of the mean that this element is, or whose derivative or log scale it is.
    int mean_index;
    // For a Jacobian element, the state index of its input.
    int input_index;
};

constexpr int LOG_SCALE_MARKER = -2;

INLINE ElementInfo get_element_info(const Memory& m, int index) {
    return {m.tables[3 * index], m.tables[3 * index + 1], m.tables[3 * index + 2]};
}

INLINE bool is_violating_log_scale(const Memory& m, int level, int index) {
    const ElementInfo element = get_element_info(m, index);
    return element.level == level && element.input_index == LOG_SCALE_MARKER &&
           m.violation_mask[element.mean_index];
}

// Fills `violation_mask`, and returns whether a domain check failed.
NOINLINE bool find_violations(int level) {
    const Memory m;
    FOR_EACH(RunGroup, index, STATE_SIZE) m.violation_mask[index] = 0;
    RunGroup::sync();
    return !check_domain<true>(level);
}

// Changes the log scale of each violating mean that has drifted, so that its previous value is 1.
INLINE bool renormalize(const Memory& m, int level) {
    const auto has_drifted = [&](int index) {
        return is_violating_log_scale(m, level, index) &&
               fabs(log(m.previous[get_element_info(m, index).mean_index])) >
                   RENORMALIZATION_THRESHOLD;
    };
    if (!any_of<RunGroup>(STATE_SIZE, has_drifted)) return false;
    double* const factors = m.scratch;
    FOR_EACH(RunGroup, index, STATE_SIZE) factors[index] = 1.0;
    RunGroup::sync();
    FOR_EACH(RunGroup, scale_index, STATE_SIZE) {
        if (!has_drifted(scale_index)) continue;
        const int mean_index = get_element_info(m, scale_index).mean_index;
        const double log_scale = m.previous[scale_index] + log(m.previous[mean_index]);
        factors[mean_index] = exp(m.previous[scale_index] - log_scale);
        m.previous[mean_index] *= factors[mean_index];
        m.previous[scale_index] = m.current[scale_index] = log_scale;
    }
    RunGroup::sync();
    FOR_EACH(RunGroup, index, STATE_SIZE) {
        const ElementInfo element = get_element_info(m, index);
        if (element.level >= level && element.input_index >= 0)
            m.previous[index] *= factors[element.mean_index] / factors[element.input_index];
    }
    RunGroup::sync();
    return true;
}

// Sets the log scale of each violating mean to its batch maximum, if the two are far apart.
INLINE bool reset_log_scales(const Memory& m, int level, Batch batch) {
    if (!any_of<RunGroup>(STATE_SIZE,
                          [&](int index) { return is_violating_log_scale(m, level, index); }))
        return false;
    compute_estimate(BATCH_MAXIMA, level, batch);
    const bool is_changed = any_of<RunGroup>(STATE_SIZE, [&](int index) {
        const bool is_distant = is_violating_log_scale(m, level, index) &&
                                is_finite(m.scratch[index]) &&
                                fabs(m.scratch[index] - m.current[index]) >
                                    LOG_SCALE_RESET_THRESHOLD;
        if (is_distant) m.current[index] = m.scratch[index];
        return is_distant;
    });
    RunGroup::sync();
    return is_changed;
}

// Copies from `source` each mean whose mask equals `is_violating`, with its Jacobian and log scale.
INLINE void restore_means(const Memory& m, int level, const double* source, int is_violating) {
    FOR_EACH(RunGroup, index, STATE_SIZE) {
        const ElementInfo element = get_element_info(m, index);
        if (element.level == level && m.violation_mask[element.mean_index] == is_violating)
            m.current[index] = source[index];
    }
    RunGroup::sync();
}

struct RepairResult {
    SafeguardCounts counts;
    // If true, later levels must be reinitialized, because the scale of their input has changed.
    bool has_new_scale = false;
};

NOINLINE RepairResult repair_level(int level, StepBatches batches, bool is_tracked,
                                   bool has_previous_state) {
    const Memory m;
    RepairResult result;
    // Runs at most twice; the second iteration uses the full batch.
    for (;; is_tracked = false) {
        const Batch batch = get_batch(level, batches);
        if (!find_violations(level)) return result;
        if (HAS_RESCALING && is_tracked && renormalize(m, level)) {
            ++result.counts.rescale_count;
            compute_estimate(TRACKED, level, batch);
            if (!find_violations(level)) return result;
        }
        const bool has_new_scale = HAS_RESCALING && reset_log_scales(m, level, batch);
        result.counts.rescale_count += has_new_scale;
        result.has_new_scale |= has_new_scale;
        if (is_tracked) {
            ++result.counts.reset_count;
            FOR_EACH(RunGroup, index, STATE_SIZE) m.scratch[index] = m.current[index];
            RunGroup::sync();
            compute_estimate(RESET, level, batch);
            restore_means(m, level, m.scratch, false);
        } else if (has_new_scale) {
            compute_estimate(REINITIALIZED, level, batch);
        }
        if (batch.count == 0 || !has_dataset(level) || !find_violations(level)) return result;
        // The minibatch mean is also out of bounds.
        if (has_previous_state) {
            result.counts.reset_count += !is_tracked;
            restore_means(m, level, m.previous, true);
            return result;
        }
        ++result.counts.restart_count;
        select_full_batch(level, 1, batches);
        compute_estimate(REINITIALIZED, level, get_batch(level, batches));
    }
}

// Updates the estimates for the current x. With `reinitialize`, each is a plain minibatch mean.
INLINE SafeguardCounts update_estimates(Phase phase, StepBatches batches, bool reinitialize) {
    SafeguardCounts counts;
#pragma unroll
    for (int level = 0; level < LEVEL_COUNT; ++level) {
        const bool is_tracked = phase == STEPPING && !reinitialize;
        if (is_tracked) {
            compute_estimate(TRACKED, level, get_batch(level, batches));
        } else if (HAS_SPLIT_REFRESH && level == 0 && !reinitialize) {
            compute_estimate(VALUES, level,
                             get_batch(level, batches, int(get_frame().job.split_batch_sizes[0])));
            compute_estimate(JACOBIANS, level,
                             get_batch(level, batches, int(get_frame().job.split_batch_sizes[1])));
        } else {
            compute_estimate(REINITIALIZED, level, get_batch(level, batches));
        }
        if (!check_domain<false>(level)) {
            const RepairResult result = repair_level(
                level, batches, is_tracked && has_tracked_values(level), phase != STARTING);
            counts += result.counts;
            reinitialize |= result.has_new_scale;
        }
        clip_jacobian(level);
    }
    compute_direction(phase == STEPPING && !reinitialize ? TRACKED : REINITIALIZED);
    return counts;
}

// Initializes the state at `x`. Any smoothing parameters follow the variables in `x`.
INLINE void initialize_state(const Memory& m, const double* x) {
    FOR_EACH(RunGroup, index, STATE_SIZE) {
        const bool is_smoothing_parameter =
            SMOOTHING_OFFSET <= index && index < SMOOTHING_OFFSET + SMOOTHING_COUNT;
        m.current[index] = index < DIMENSION        ? x[index]
                           : is_smoothing_parameter ? x[DIMENSION + index - SMOOTHING_OFFSET]
                                                    : 0.0;
    }
    RunGroup::sync();
}
