//! Branchless projection on a small simplex, in registers.

use std::ops::Range;

use storm_ir::layout::ModelLayout;
use storm_ir::plan::Address;
use storm_numerics::elementwise::Real;
use storm_numerics::prox::build_sorting_network;

use super::ops::PlanLowerer;

/// Returns the range and total of the simplex if the proximal map is only that one projection.
fn get_single_simplex(model: &ModelLayout) -> Option<(Range<usize>, f64)> {
    let [simplex] = model.prox.get_simplices()?.try_into().ok()?;
    Some(simplex)
}

/// Estimates the instruction count of the proximal map; `None` if it cannot be lowered.
pub(super) fn estimate_projection_cost(model: &ModelLayout) -> Option<usize> {
    let len = get_single_simplex(model)?.0.len();
    (2..=16).contains(&len).then(|| 2 * build_sorting_network(len).1 + 5 * len)
}

impl PlanLowerer<'_> {
    pub(crate) fn lower_simplex_projection(&mut self, x: Address) {
        let Some((range, total)) = get_single_simplex(self.model) else { return };
        let (x, len) = (x + range.start, range.len());
        let max = |a, b| Real::select(Real::less_than(a, b), b, a);
        let mut sorted: Vec<_> = (0..len).map(|i| self.store_cache.read_vector(x + i, 1)).collect();
        let (pairs, count) = build_sorting_network(len);
        for &(i, j) in &pairs[..count] {
            let (a, b) = (sorted[i], sorted[j]);
            (sorted[i], sorted[j]) = (max(a, b), Real::select(a.less_than(b), a, b));
        }
        // Subtracting the maximum avoids cancellation for large elements.
        let maximum = sorted[0];
        let mut excess = maximum.splat(-total);
        let mut threshold = excess;
        for (&value, support_size) in sorted[1..].iter().zip(2..) {
            excess = excess + (value - maximum);
            threshold = max(threshold, excess * maximum.splat(1.0 / f64::from(support_size)));
        }
        for (offset, lane_count) in self.iter_vectors(len) {
            let shifted =
                (self.store_cache.read_vector(x + offset, lane_count) - maximum) - threshold;
            self.store_cache.write_vector(
                x + offset,
                lane_count,
                max(shifted, maximum.splat(0.0)),
                true,
            );
        }
    }
}
