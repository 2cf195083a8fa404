//! The arithmetic of a rotation, on one or two vectors of pairs.
//!
//! Each form leaves the data in the lanes that it loads into, and arranges the angles to match.
//! Those are arranged once for many heads.

use std::marker::PhantomData;

use super::vector::{Element, Vector};
use crate::ops::plan::Format;

/// The scaled cosines and sines of `N * V::LANES` pairs, where `N` is 1 or 2.
#[derive(Clone, Copy)]
pub(super) struct Step<T, V, const N: usize, const INTERLEAVED: bool> {
    /// Only [`Form::Neighbours`] uses the second of each two.
    cos: [[V; 2]; N],
    sin: [[V; 2]; N],
    element: PhantomData<T>,
}

/// A norm's weights, in the lanes that the data of a step loads into.
pub(super) type Weights<V, const N: usize> = [[V; 2]; N];

#[derive(PartialEq)]
enum Form {
    /// `a0 a1 ..` and `b0 b1 ..` are loaded from the two halves.
    Halves,
    /// The same for bf16, two of which fill a lane: as `a0 a2 ..` and `a1 a3 ..`, and so for `b`.
    PackedHalves,
    /// `a0 b0 a1 b1 ..` meets itself with neighbours swapped, and angles that are each there twice.
    Neighbours,
    /// The same for bf16, where a lane holds `a0 b0` and comes apart with no shuffle.
    PackedNeighbours,
}

impl<T: Element, V: Vector<Float = T::Float>, const N: usize, const INTERLEAVED: bool>
    Step<T, V, N, INTERLEAVED>
{
    const FORM: Form = match (INTERLEAVED, T::FORMAT, N) {
        (false, Format::BF16, 2) => Form::PackedHalves,
        (false, Format::BF16 | Format::F16 | Format::F32 | Format::F64, _) => Form::Halves,
        (true, Format::BF16, _) => Form::PackedNeighbours,
        (true, Format::F16 | Format::F32 | Format::F64, _) => Form::Neighbours,
    };

    /// # Safety
    ///
    /// The CPU must support `V`, and both pointers be valid for the step's pairs.
    #[inline(always)]
    pub unsafe fn new(
        cos: *const T::Float,
        sin: *const T::Float,
        [cos_scale, sin_scale]: [T::Float; 2],
    ) -> Self {
        // SAFETY: the CPU supports `V`, and `cos` and `sin` each hold `N * V::LANES` values.
        unsafe {
            Self {
                cos: Self::arrange(cos, [cos_scale, cos_scale]),
                sin: Self::arrange(sin, [-sin_scale, sin_scale]),
                element: PhantomData,
            }
        }
    }

    /// Its contract is that of [`Self::new`]. Only [`Form::Neighbours`] uses `scale_of_a`.
    #[inline(always)]
    unsafe fn arrange(from: *const T::Float, [scale_of_a, scale]: [T::Float; 2]) -> [[V; 2]; N] {
        const { assert!(matches!(N, 1 | 2)) };
        // SAFETY: the CPU supports `V`, and these are the first and the last of `N` vectors at `from`.
        unsafe {
            let mut values = [V::load(from), V::load(from.add((N - 1) * V::LANES))];
            if Self::FORM == Form::PackedHalves {
                values = V::unzip(values);
            }
            let mut arranged = [values; N];
            for (place, value) in arranged.iter_mut().zip(values) {
                let scaled = value.mul(V::splat(scale));
                *place = match Self::FORM {
                    Form::Neighbours => V::zip([value.mul(V::splat(scale_of_a)), scaled]),
                    _ => [scaled; 2],
                };
            }
            arranged
        }
    }

    /// The norm's weights for the channels that [`Self::run`] would read at `from`.
    ///
    /// # Safety
    ///
    /// The CPU must support `V`, and `from` be valid for those channels.
    #[inline(always)]
    pub unsafe fn weights(from: *const T::Float, partner: usize) -> Weights<V, N> {
        // SAFETY: the CPU supports `V`. These loads cover `2 * N` vectors from `from` on if the pairs
        // are interleaved, and otherwise `N` from there and `N` from `partner`, as `run` does.
        unsafe {
            let mut weights = [[V::load(from); 2]; N];
            for (i, two) in weights.iter_mut().enumerate() {
                let (first, apart) = match INTERLEAVED {
                    true => (from.add(2 * i * V::LANES), V::LANES),
                    false => (from.add(i * V::LANES), partner),
                };
                *two = [V::load(first), V::load(first.add(apart))];
                if Self::FORM == Form::PackedNeighbours {
                    *two = V::unzip(*two);
                }
            }
            if Self::FORM == Form::PackedHalves {
                let ([a0, b0], [a1, b1]) = (weights[0], weights[N - 1]);
                let (a, b) = (V::unzip([a0, a1]), V::unzip([b0, b1]));
                (weights[0], weights[N - 1]) = ([a[0], b[0]], [a[1], b[1]]);
            }
            weights
        }
    }

    /// Rotates the pairs that begin at `src`. Half-split ones have partners `partner` further on.
    /// With a `norm`, they are first multiplied by its factor and then by its weights.
    ///
    /// # Safety
    ///
    /// Both pointers must be valid for those channels, and be equal or disjoint.
    #[inline(always)]
    pub unsafe fn run(
        &self,
        src: *const T,
        dst: *mut T,
        partner: usize,
        norm: Option<(V, &Weights<V, N>)>,
    ) {
        let Self { cos, sin, .. } = self;
        debug_assert!(INTERLEAVED || partner >= N * V::LANES);
        // SAFETY: the step exists, so the CPU supports `V`. Each form touches only its `N * V::LANES`
        // pairs, and loads a pair before it stores it. The packed forms are chosen only for bf16.
        unsafe {
            if Self::FORM == Form::PackedHalves {
                let (mut a, mut b) = (V::load_packed(src), V::load_packed(src.add(partner)));
                for i in 0..N {
                    [a[i], b[i]] = rotate_pair(normed([a[i], b[i]], norm, i), cos[i][0], sin[i][0]);
                }
                V::store_packed(a, dst);
                return V::store_packed(b, dst.add(partner));
            }
            for i in 0..N {
                let offset = i * V::LANES * if INTERLEAVED { 2 } else { 1 };
                let (src, dst, cos, sin) = (src.add(offset), dst.add(offset), cos[i], sin[i]);
                match Self::FORM {
                    Form::Halves | Form::PackedHalves => {
                        let x = normed([V::load(src), V::load(src.add(partner))], norm, i);
                        let [a, b] = rotate_pair(x, cos[0], sin[0]);
                        a.store(dst);
                        b.store(dst.add(partner));
                    }
                    Form::Neighbours => {
                        let x = normed([V::load(src), V::load(src.add(V::LANES))], norm, i);
                        let partners = V::swap_neighbours(x);
                        for j in 0..2 {
                            let rotated = x[j].mul_add(cos[j], partners[j].mul(sin[j]));
                            rotated.store(dst.add(j * V::LANES));
                        }
                    }
                    Form::PackedNeighbours => {
                        let x = normed(V::load_packed(src), norm, i);
                        V::store_packed(rotate_pair(x, cos[0], sin[0]), dst);
                    }
                }
            }
        }
    }
}

/// # Safety
///
/// The CPU must support `V`.
#[inline(always)]
unsafe fn normed<V: Vector, const N: usize>(
    [a, b]: [V; 2],
    norm: Option<(V, &Weights<V, N>)>,
    i: usize,
) -> [V; 2] {
    let Some((factor, weights)) = norm else {
        return [a, b];
    };
    // SAFETY: the CPU supports `V`, and no memory is touched.
    unsafe {
        [
            a.mul(factor).mul(weights[i][0]),
            b.mul(factor).mul(weights[i][1]),
        ]
    }
}

/// The rotation itself.
///
/// # Safety
///
/// The CPU must support `V`.
#[inline(always)]
unsafe fn rotate_pair<V: Vector>([a, b]: [V; 2], cos: V, sin: V) -> [V; 2] {
    // SAFETY: the CPU supports `V`, and no memory is touched.
    unsafe { [a.mul_sub(cos, b.mul(sin)), b.mul_add(cos, a.mul(sin))] }
}
