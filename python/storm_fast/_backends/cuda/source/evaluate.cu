// Writes the full-batch objective at each point, followed by the gradient if `result_size` > 1.
// `job_indices` selects each point's job, and so its data.

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, BLOCKS_PER_MULTIPROCESSOR)
    evaluate(const LaunchData* launch_data, const i64* job_indices, const double* points,
             double* results, i64 result_size) {
    initialize_frame(launch_data, job_indices[get_run_index()]);
    const Memory m;
    initialize_state(m, points + get_run_index() * (DIMENSION + SMOOTHING_COUNT));
    update_estimates(STARTING, StepBatches{0, 0, 0}, true);
    const double objective = m.current[OBJECTIVE_OFFSET] + compute_penalty();
    if (is_output_writer()) {
        double* const result = results + get_run_index() * result_size;
        FOR_EACH(RunGroup, i, result_size)
            result[i] = i == 0 ? objective : m.current[DIRECTION_OFFSET + i - 1];
    }
}
