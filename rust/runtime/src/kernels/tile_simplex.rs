//! Projects every run of a tile onto a simplex, with Michelot's method in each lane.

use fearless_simd::Simd;
use storm_numerics::elementwise::{NativeVector, Real, select_max};
use storm_numerics::prox::CANCELLATION_LIMIT;

use super::tile::{LaneMask, Lanes};
use super::value::{Value, map_vectors};

/// Returns the lanes for which the projection is inaccurate or non-finite.
#[inline(always)]
pub(crate) fn project_on_simplex<S: Simd>(simd: S, x: &mut [Lanes], total: f64) -> LaneMask {
    let (mut initial_excess, mut active_count) =
        (Lanes::splat(-total), Lanes::splat(x.len() as f64));
    for element in &*x {
        initial_excess = initial_excess.add(simd, element);
    }
    let mut threshold =
        map_vectors!(Lanes, simd, [&initial_excess, &active_count], |[excess, count]| excess
            / count);
    // The threshold is nondecreasing, so each iteration but the last removes an element in some
    // lane.
    loop {
        let (mut excess, mut count) = (Lanes::splat(-total), Lanes::default());
        for element in &*x {
            excess = map_vectors!(Lanes, simd, [&excess, element, &threshold], |[
                sum,
                element,
                threshold,
            ]| {
                sum + NativeVector::select(threshold.less_than(element), element, sum.splat(0.0))
            });
            count = map_vectors!(Lanes, simd, [&count, element, &threshold], |[
                sum,
                element,
                threshold,
            ]| {
                sum + NativeVector::select(
                    threshold.less_than(element),
                    sum.splat(1.0),
                    sum.splat(0.0),
                )
            });
        }
        if Lanes::find_failing_lanes(|lane| count.0[lane] == active_count.0[lane]) == 0 {
            break;
        }
        active_count = count;
        threshold = map_vectors!(Lanes, simd, [&threshold, &excess, &count], |[
            previous,
            excess,
            count,
        ]| {
            select_max([previous, excess / count])
        });
    }
    for element in x {
        *element =
            map_vectors!(Lanes, simd, [element, &threshold], |[element, threshold]| select_max([
                threshold.splat(0.0),
                element - threshold
            ]));
    }
    let total_shift = threshold.multiply(simd, &active_count);
    Lanes::find_failing_lanes(|lane| {
        let is_accurate = total_shift.0[lane].abs() <= CANCELLATION_LIMIT * total;
        is_accurate & initial_excess.0[lane].is_finite() & (active_count.0[lane] > 0.0)
    })
}
