//! Software prefetch hints.

pub const CACHE_LINE_BYTES: usize = 64;
/// The hardware prefetcher covers the remainder of a longer row.
const MAX_PREFETCHED_BYTES: usize = 2048;

#[inline(always)]
pub fn prefetch_range<T>(start: *const T, count: usize) {
    let end =
        start.addr().wrapping_add(count.saturating_mul(size_of::<T>()).min(MAX_PREFETCHED_BYTES));
    let mut line = start.cast::<i8>().map_addr(|address| address & !(CACHE_LINE_BYTES - 1));
    while line.addr() < end {
        prefetch_line(line);
        line = line.wrapping_add(CACHE_LINE_BYTES);
    }
}

#[inline(always)]
pub fn prefetch_line<T>(address: *const T) {
    // SAFETY: a prefetch is a hint, and never faults.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => {
                use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
                _mm_prefetch::<_MM_HINT_T0>(address.cast());
            }
            target_arch = "aarch64" => {
                std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
            }
            _ => {}
        }
    }
}
