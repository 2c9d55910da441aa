// Implements `kernels.momentum`. The generator defines the storage types Estimate, NewValue and
// OldValue.

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
    momentum(Estimate* v, const NewValue* new_values, const OldValue* old_values,
             double one_minus_beta, long long count) {
    const long long i = static_cast<long long>(blockIdx.x) * BLOCK_SIZE + threadIdx.x;
    if (i < count) v[i] = Estimate(new_values[i] + one_minus_beta * (double(v[i]) - old_values[i]));
}
