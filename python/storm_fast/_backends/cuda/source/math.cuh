// Reductions and bounds checks that generated code calls.

// Sums term(0), ..., term(count - 1) in one thread.
template <class Term>
INLINE double sum_sequentially(int count, Term term) {
    double sum = 0.0;
    for (int k = 0; k < count; ++k) sum += term(k);
    return sum;
}

// Reduces `value` with term(k) for each k that is scattered to `target_index`. `table` has CSR
// form: table[target_index] is the offset in `table` of the first such k.
template <class Op, class Term>
INLINE double reduce_scattered(double value, const int* table, int target_index, Term term) {
    const int end = __ldg(table + target_index + 1);
    for (int index = __ldg(table + target_index); index < end; ++index)
        value = Op::apply(value, term(__ldg(table + index)));
    return value;
}

INLINE bool is_in_bounds(double value, double lower, double upper) {
    return lower <= value && value <= upper;
}

// Marks the means that out-of-bounds values depend on. `pairs` is a flat array of (value index,
// mean index).
INLINE void mark_violations(const double* values, double lower, double upper, const int* pairs,
                            int count) {
    const Memory m;
    FOR_EACH(RunGroup, i, count) {
        if (!is_in_bounds(values[pairs[2 * i]], lower, upper))
            atomicExch(m.violation_mask + pairs[2 * i + 1], 1);
    }
}
