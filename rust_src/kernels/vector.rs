//! Sixteen float32 lanes, and how rows of each element type are moved in and out of them.

use fearless_simd::{f32x16, prelude::*};
use ndarray::{ArrayView1, ArrayViewMut1};

pub const LANES: usize = 16;
pub type Vector<S> = f32x16<S>;

/// A number as it is stored. All arithmetic is float32.
pub trait Element: Copy + Default + Send + Sync {
    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }
}

/// The bits of a bfloat16, for which NumPy has no type.
pub type Bf16 = u16;

impl Element for Bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self) << 16)
    }
    /// Rounds to the nearest, ties to even, without branches.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7FFF + ((bits >> 16) & 1));
        ((if value.is_nan() { 0x7FC0_0000 } else { rounded }) >> 16) as u16
    }
}

#[inline(always)]
pub fn splat<S: Simd>(simd: S, value: f32) -> Vector<S> {
    Vector::splat(simd, value)
}

/// The `index`th vector of a row, padded with zeros past the row's end.
#[inline(always)]
pub fn load<S: Simd, T: Element>(simd: S, row: &[T], index: usize) -> Vector<S> {
    let rest = &row[index * LANES..];
    let stored = rest.first_chunk().copied().unwrap_or_else(|| padded(rest));
    let mut lanes = [0.0; LANES];
    for (lane, value) in lanes.iter_mut().zip(stored) {
        *lane = value.widen();
    }
    Vector::load_array(simd, lanes)
}

#[inline(always)]
fn padded<T: Element>(rest: &[T]) -> [T; LANES] {
    let mut stored = [T::default(); LANES];
    stored[..rest.len()].copy_from_slice(rest);
    stored
}

/// Writes the `index`th vector of a row, dropping lanes past the row's end.
#[inline(always)]
pub fn store<S: Simd, T: Element>(value: Vector<S>, row: &mut [T], index: usize) {
    let mut stored = [T::default(); LANES];
    for (slot, lane) in stored.iter_mut().zip(value.to_array()) {
        *slot = T::narrow(lane);
    }
    let rest = &mut row[index * LANES..];
    match rest.first_chunk_mut() {
        Some(whole) => *whole = stored,
        None => rest.copy_from_slice(&stored[..rest.len()]),
    }
}

/// Asks for the `index`th vector of a row ahead of time. Rows of a tile lie too far apart for the processor to guess.
#[inline(always)]
#[allow(unused_variables)]
pub fn prefetch<T>(row: &[T], index: usize) {
    // SAFETY: a prefetch is a hint, which reads nothing and cannot fault, whatever the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(row.as_ptr().wrapping_add(index * LANES).cast());
    }
}

#[inline(always)]
pub fn load_all<S: Simd>(simd: S, row: &[f32]) -> Vec<Vector<S>> {
    (0..row.len().div_ceil(LANES)).map(|index| load(simd, row, index)).collect()
}

#[inline(always)]
pub fn store_all<S: Simd>(values: &[Vector<S>], row: &mut [f32]) {
    for (index, value) in values.iter().enumerate() {
        store(*value, row, index);
    }
}

#[inline(always)]
pub fn row<T>(view: ArrayView1<'_, T>) -> &[T] {
    view.to_slice().expect("channels must be contiguous")
}

#[inline(always)]
pub fn row_mut<T>(view: ArrayViewMut1<'_, T>) -> &mut [T] {
    view.into_slice().expect("channels must be contiguous")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bfloat16_rounds_ties_to_even_and_keeps_nan() {
        assert_eq!(Bf16::narrow(f32::from_bits(0x3F80_8000)), 0x3F80);
        assert_eq!(Bf16::narrow(f32::from_bits(0x3F81_8000)), 0x3F82);
        assert_eq!(Bf16::narrow(f32::NEG_INFINITY).widen(), f32::NEG_INFINITY);
        assert!(Bf16::narrow(f32::from_bits(0x7FFF_FFFF)).widen().is_nan());
    }

    #[test]
    fn a_partial_vector_round_trips() {
        let source: Vec<f32> = (0..21).map(|i| i as f32).collect();
        let mut copy = vec![0.0; 21];
        fearless_simd::dispatch!(fearless_simd::Level::new(), simd => {
            store_all(&load_all(simd, &source), &mut copy)
        });
        assert_eq!(copy, source);
    }
}
