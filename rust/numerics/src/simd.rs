//! Run-time selection of the SIMD instruction set.

use std::cell::Cell;

use fearless_simd::{Level, Simd, SimdFloat};

/// Returns the name and level of each instruction set that the CPU supports, fastest first.
pub fn detect_simd_levels() -> Vec<(&'static str, Level)> {
    let mut levels = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        levels.extend(Level::new().as_avx512().map(|simd| ("avx512", Level::Avx512(simd))));
        levels.extend(Level::new().as_avx2().map(|simd| ("avx2", Level::Avx2(simd))));
    }
    levels
        .push((if cfg!(target_arch = "aarch64") { "neon" } else { "baseline" }, Level::baseline()));
    levels
}

/// Returns the JIT's lane count for `level`, or `None` if the JIT does not support it.
pub fn get_jit_vector_width(level: Level) -> Option<usize> {
    cfg_select! {
        target_arch = "x86_64" => { level.as_avx512().map(|_| 8).or(level.as_avx2().map(|_| 4)) }
        _ => { Some(level).and(None) }
    }
}

/// Runs `body` with the target features of `simd` in a non-inlined function, so that its loop does
/// not compete with the caller for registers.
#[inline(never)]
pub fn call_outlined<S: Simd>(simd: S, body: impl FnOnce()) {
    simd.vectorize(body);
}

/// Evaluates `$body` with `$simd` as the token of `$level`, which must be one of
/// [`detect_simd_levels`].
#[macro_export]
macro_rules! dispatch {
    ($level:expr, $simd:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            other => {
                let $simd = other.as_sse2().expect("every x86-64 processor has SSE2");
                $body
            }
            #[cfg(not(target_arch = "x86_64"))]
            other => fearless_simd::dispatch!(other, $simd => $body),
        }
    };
}

/// The maximum lane count of any instruction set, and the minimum padding of every buffer.
pub const MAX_LANES: usize = 8;

pub trait FloatVector<S: Simd>: SimdFloat<S, Element = f64> {
    /// # Safety
    /// `source` must be valid for reads of `LEN` elements.
    #[inline(always)]
    unsafe fn read<T: ReadF64>(simd: S, source: *const T) -> Self {
        Self::from_fn(
            simd,
            // SAFETY: `lane < LEN`, and the caller guarantees `LEN` readable elements.
            #[inline(always)]
            |lane| unsafe { (*source.add(lane)).read_f64() },
        )
    }

    /// # Safety
    /// `destination` must be valid for writes of `LEN` elements.
    #[inline(always)]
    unsafe fn write(self, destination: *mut f64) {
        // SAFETY: the caller guarantees `LEN` writable elements.
        self.store_slice(unsafe { std::slice::from_raw_parts_mut(destination, Self::LEN) });
    }

    /// Reads the first `LEN` elements of `source`.
    #[inline(always)]
    fn load(simd: S, source: &[impl ReadF64]) -> Self {
        let source = &source[..Self::LEN];
        Self::from_fn(
            simd,
            #[inline(always)]
            |lane| source[lane].read_f64(),
        )
    }

    /// Writes the first `LEN` elements of `destination`.
    #[inline(always)]
    fn store(self, destination: &[Cell<f64>]) {
        // SAFETY: `get_cell_pointer` checks the length, and cells are writable.
        unsafe { self.write(get_cell_pointer(destination, Self::LEN)) }
    }
}

impl<S: Simd, V: SimdFloat<S, Element = f64>> FloatVector<S> for V {}

/// An element type of stored data. All arithmetic is in `f64`.
pub trait StorageFloat: Copy + Into<f64> {
    #[inline(always)]
    fn to_f64(self) -> f64 {
        self.into()
    }
}

impl StorageFloat for f32 {}

impl StorageFloat for f64 {}

/// A float, or a cell that holds one. Kernels take cells where an input may alias an output.
pub trait ReadF64 {
    fn read_f64(&self) -> f64;
}

impl<T: StorageFloat> ReadF64 for T {
    #[inline(always)]
    fn read_f64(&self) -> f64 {
        self.to_f64()
    }
}

impl<T: StorageFloat> ReadF64 for Cell<T> {
    #[inline(always)]
    fn read_f64(&self) -> f64 {
        self.get().to_f64()
    }
}

#[inline(always)]
pub fn as_cells<T>(values: &mut [T]) -> &[Cell<T>] {
    Cell::from_mut(values).as_slice_of_cells()
}

/// Returns a pointer that is valid for reads and writes of the first `len` of `cells`.
///
/// # Panics
/// If there are fewer than `len` cells.
#[inline(always)]
pub fn get_cell_pointer<T>(cells: &[Cell<T>], len: usize) -> *mut T {
    cells[..len].as_ptr().cast::<T>().cast_mut()
}

/// A scalar load that the compiler cannot vectorize. A gather is slower than scalar loads, and so
/// is a vector load after scalar stores, which prevents store-to-load forwarding.
#[inline(always)]
pub fn load_unvectorized(x: &f64) -> f64 {
    // SAFETY: a reference is valid and aligned for a read.
    unsafe { std::ptr::read_volatile(x) }
}
