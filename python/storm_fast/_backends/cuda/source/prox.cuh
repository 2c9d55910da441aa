// In-place proximal operators. Each thread accesses only its assigned elements of `x`. A non-finite
// input gives a non-finite output.

namespace prox {

INLINE double clamp(double x, double lower, double upper) { return fmin(fmax(x, lower), upper); }

template <class Threads>
INLINE void soft_threshold(double* x, int n, const double* l1, double step) {
    FOR_EACH(Threads, i, n) x[i] -= clamp(x[i], -step * l1[i], step * l1[i]);
}

// Soft thresholding for a nonnegative domain, where the L1 term is linear.
template <class Threads>
INLINE void subtract_l1(double* x, int n, const double* l1, double step) {
    FOR_EACH(Threads, i, n) x[i] -= step * l1[i];
}

template <class Threads>
INLINE void project_box(double* x, int n, const double* lower, const double* upper) {
    FOR_EACH(Threads, i, n)
        x[i] = is_finite(x[i]) ? clamp(x[i], lower[i], upper[i]) : not_a_number();
}

template <class Threads>
INLINE void project_ball(double* x, int n, double radius) {
    const double squared_norm = reduce_range<Threads, Add>(n, [&](int i) { return x[i] * x[i]; });
    if (1e-200 <= squared_norm && squared_norm < 1e200) {
        if (squared_norm <= radius * radius) return;
        const double factor = radius / sqrt(squared_norm);
        FOR_EACH(Threads, i, n) x[i] *= factor;
        return;
    }
    // The squared norm may have overflowed or underflowed.
    const double maximum = reduce_range<Threads, Max>(n, [&](int i) { return fabs(x[i]); });
    const double relative_norm = sqrt(
        reduce_range<Threads, Add>(n, [&](int i) { return (x[i] / maximum) * (x[i] / maximum); }));
    if (maximum * relative_norm > radius) {
        FOR_EACH(Threads, i, n) x[i] = x[i] / maximum * (radius / relative_norm);
    }
}

// Michelot's method, on differences from the maximum to avoid cancellation.
template <class Threads, bool USE_ABS>
INLINE void threshold_to_total(double* x, int n, double total) {
    const auto get_value = [&](int i) { return USE_ABS ? fabs(x[i]) : x[i]; };
    const double maximum = reduce_range<Threads, Max>(
        n, [&](int i) { return is_finite(x[i]) ? get_value(i) : infinity(); });
    if (!is_finite(maximum)) return;
    double threshold = -total;
    for (;;) {
        double sum_and_count[2] = {0.0, 0.0};
        FOR_EACH(Threads, i, n) {
            if (get_value(i) - maximum > threshold) {
                sum_and_count[0] += get_value(i) - maximum;
                sum_and_count[1] += 1.0;
            }
        }
        Threads::template all_reduce<Add>(sum_and_count);
        const double next = (sum_and_count[0] - total) / sum_and_count[1];
        if (!(next > threshold)) break;
        threshold = next;
    }
    FOR_EACH(Threads, i, n) {
        const double excess = get_value(i) - maximum - threshold;
        x[i] = excess > 0.0 ? (USE_ABS ? copysign(excess, x[i]) : excess) : 0.0;
    }
}

template <class Threads>
INLINE void project_simplex(double* x, int n, double total) {
    threshold_to_total<Threads, false>(x, n, total);
}

template <class Threads>
INLINE void project_l1_ball(double* x, int n, double radius) {
    if (reduce_range<Threads, Add>(n, [&](int i) { return fabs(x[i]); }) > radius) {
        threshold_to_total<Threads, true>(x, n, radius);
    }
}

// The midpoint of `left` and `right` in the ordering of representable doubles.
INLINE double bisect_floats(double left, double right) {
    const auto to_ordinal = [](double x) {
        return __double_as_longlong(fabs(x)) * (x < 0.0 ? -1 : 1);
    };
    const i64 a = to_ordinal(left), b = to_ordinal(right),
              middle = a / 2 + b / 2 + (a % 2 + b % 2) / 2;
    return middle < 0 ? -__longlong_as_double(-middle) : __longlong_as_double(middle);
}

// Proximal operator of a simplex with bounds and L1 weights. The element sum decreases with the
// multiplier, whose root is found by a bracketed Newton search.
template <class Threads>
struct BoundedSimplex {
    double* x;
    int n;
    double total;
    const double *lower, *upper, *l1;
    double step;

    struct Trial {
        double multiplier, residual, free_count, l1_norm;
    };

    // The solution interpolates by `fraction` from the elements at `near` to those at `far`.
    struct Root {
        Trial near;
        double far, fraction;
    };

    INLINE double compute_element(int i, double multiplier, bool& is_free) const {
        const double l1_threshold = l1 ? step * l1[i] : 0.0, shifted = x[i] - multiplier;
        const double thresholded = shifted - clamp(shifted, -l1_threshold, l1_threshold);
        is_free = fabs(shifted) >= l1_threshold && lower[i] < thresholded && thresholded < upper[i];
        return clamp(thresholded, lower[i], upper[i]);
    }

    INLINE Trial evaluate_trial(double multiplier) const {
        double sums[3] = {0.0, 0.0, 0.0};
        FOR_EACH(Threads, i, n) {
            bool is_free;
            const double value = compute_element(i, multiplier, is_free);
            sums[0] += value;
            sums[1] += is_free;
            sums[2] += fabs(value);
        }
        Threads::template all_reduce<Add>(sums);
        return {multiplier, sums[0] - total, sums[1], sums[2]};
    }

    INLINE Root find_root() const {
        const double tolerance = 0x1p-52 * (4.0 + sqrt(double(n)));
        Trial low = {-infinity(), infinity(), 0.0, 0.0}, high = {infinity(), -infinity(), 0.0, 0.0};
        double multiplier = 0.0, expansion_factor = 1.0;
        for (int iteration = 1;; ++iteration) {
            const Trial trial = evaluate_trial(multiplier);
            if (!(fabs(trial.residual) > tolerance * fmin(trial.l1_norm, MAX_DOUBLE))) {
                return {trial, multiplier, 0.0};
            }
            if (trial.residual > 0.0) {
                low = trial;
            } else {
                high = trial;
            }
            const double left = low.multiplier, right = high.multiplier;
            const auto is_in_bracket = [&](double t) { return left < t && t < right; };
            double next = multiplier + trial.residual / trial.free_count;
            if (trial.free_count == 0.0) {
                next = multiplier + trial.residual * expansion_factor;
                expansion_factor *= 8.0;
            }
            if (next == multiplier) next = nextafter(next, trial.residual * infinity());
            if (!is_in_bracket(next)) next = 0.5 * left + 0.5 * right;
            if (!is_in_bracket(next) ||
                (iteration > MAX_UNSAFEGUARDED_ITERATIONS && iteration % 2 == 0)) {
                next = bisect_floats(left, right);
            }
            if (!is_in_bracket(next)) {
                const bool is_low_nearer = !is_finite(right) || low.residual < -high.residual;
                const Trial near = is_low_nearer ? low : high, far = is_low_nearer ? high : low;
                return {near, far.multiplier, near.residual / (near.residual - far.residual)};
            }
            multiplier = next;
        }
    }

    INLINE void apply() const {
        if (any_of<Threads>(n, [&](int i) { return !is_finite(x[i]); })) return;
        Root root;
        for (bool is_recentered = false;; is_recentered = true) {
            root = find_root();
            if (is_recentered || fabs(root.near.multiplier) <= CANCELLATION_LIMIT * root.near.l1_norm)
                break;
            // The multiplier has too little precision. Subtracting it is exact for nearby elements.
            FOR_EACH(Threads, i, n)
                x[i] = clamp(x[i] - root.near.multiplier, -MAX_DOUBLE, MAX_DOUBLE);
        }
        FOR_EACH(Threads, i, n) {
            bool is_free;
            double value = compute_element(i, root.near.multiplier, is_free);
            if (root.fraction > 0.0) {
                value += (compute_element(i, root.far, is_free) - value) * root.fraction;
                value = clamp(value, lower[i], upper[i]);
            }
            x[i] = root.near.residual == root.near.residual ? value : not_a_number();
        }
    }
};

template <class Threads>
INLINE void project_bounded_simplex(double* x, int n, double total, const double* lower,
                                    const double* upper, const double* l1, double step) {
    BoundedSimplex<Threads>{x, n, total, lower, upper, l1, step}.apply();
}

}  // namespace prox
