//! The arithmetic of the backward pass, on the channels of one head.

use std::ops::Range;

use crate::ops::Channels;
use crate::ops::cpu::memory::{CACHE_LINE, prefetch};
use crate::ops::cpu::norm::factor;
use crate::ops::cpu::vector::{Element, Float, Scalar, Vector};
use crate::ops::plan::Format;

/// The lanes of the widest vector. Element `i` of a run of channels adds into partial sum
/// `i % PARTIAL_SUMS` whatever the vector, so that every level gives the same bits.
const PARTIAL_SUMS: usize = 16;

/// Of `x²`, and of `back * weight * x`.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct PartialSums<F>([[F; PARTIAL_SUMS]; 2]);

impl<F: Float> PartialSums<F> {
    #[inline(always)]
    pub fn new() -> Self {
        Self([[0.0.into(); PARTIAL_SUMS]; 2])
    }
}

/// What a norm's gradient needs of all the channels that it is taken over.
#[derive(Clone, Copy)]
pub(super) struct Means<F> {
    factor: F,
    /// `mean(back * weight * unit)`: the part of the gradient along `x`, which a norm ignores.
    along: F,
}

impl<F: Float> Means<F> {
    /// The means of `N` norms, each over `width` channels.
    ///
    /// # Safety
    ///
    /// The CPU must support `V`.
    #[inline(always)]
    pub unsafe fn of<V: Vector<Float = F>, const N: usize>(
        sums: &[PartialSums<F>; N],
        width: usize,
        eps: F,
    ) -> [Self; N] {
        let (mut totals, width) = ([[eps; N]; 2], F::nearest(width as f64));
        for (i, PartialSums(sums)) in sums.iter().enumerate() {
            for (totals, sums) in totals.iter_mut().zip(sums) {
                // SAFETY: the CPU supports `V`, and each load lies inside `sums`.
                unsafe {
                    let mut vectors = [V::load(sums.as_ptr()); PARTIAL_SUMS];
                    let count = PARTIAL_SUMS / V::LANES;
                    for (j, vector) in vectors[..count].iter_mut().enumerate() {
                        *vector = V::load(sums.as_ptr().add(j * V::LANES));
                    }
                    // The upper half goes onto the lower half, as it does within a vector.
                    for log in (0..count.ilog2()).rev() {
                        for j in 0..1 << log {
                            vectors[j] = vectors[j].add(vectors[j + (1 << log)]);
                        }
                    }
                    totals[i] = vectors[0].sum();
                }
            }
        }
        // A loop of its own, so that the roots and divisions are vectorised.
        let [squares, products] = totals;
        std::array::from_fn(|i| {
            let factor = factor(squares[i], width, eps);
            let along = products[i] * factor / width;
            Self { factor, along }
        })
    }
}

/// What is done to each channel. It is a constant wherever [`Head::run`] is inlined.
pub(super) enum Pass<'a, F> {
    /// Writes the gradients of a head that has no norm.
    WithoutNorm,
    /// Adds to a norm's sums, and writes nothing else.
    Sum(&'a mut PartialSums<F>),
    /// Writes the gradients of a head that has a norm.
    WithNorm(Means<F>),
}

/// One head of one token. The names are those of the formulas in `mod.rs`.
///
/// To run it, each pointer must be valid for the head's channels or pairs, and the `of_` pointers
/// be valid for writing and overlap nothing.
pub(super) struct Head<T: Element> {
    pub channels: Channels,
    pub x: *const T,
    pub g: *const T,
    /// How far apart the channels of `x` are, and those of `g`.
    pub steps: [usize; 2],
    /// Null if it is not wanted.
    pub of_x: *mut T,
    /// In `x`, `g` and `of_x`, to ask for that memory ahead of its use.
    pub to_next_head: [usize; 3],
    /// The cosines and the sines.
    pub angles: [*const T::Float; 2],
    pub scales: [T::Float; 2],
    pub of_angles: Option<[*mut T::Float; 2]>,
    /// These two are in the order of `weight_index`. [`Pass::WithoutNorm`] uses neither.
    pub weights: *const T::Float,
    pub of_weights: *mut T::Float,
}

/// Adjacent pairs if `N` is 2, or adjacent channels that do not turn if it is 1.
struct Run<const N: usize> {
    /// Which of its elements are left to do.
    left: Range<usize>,
    /// The channel of each member of the first element. Interleaved pairs have those of their weights.
    channels: [usize; N],
    first_pair: usize,
}

impl<T: Element> Head<T> {
    /// # Safety
    ///
    /// The type's contract must hold, and the CPU support `V`. `INTERLEAVED` is `block_pairs == 1`.
    #[inline(always)]
    pub unsafe fn run<V: Vector<Float = T::Float>, const INTERLEAVED: bool>(
        &self,
        pass: &mut Pass<T::Float>,
    ) {
        let Channels {
            head_dim,
            start,
            pairs,
            block_pairs,
        } = self.channels;
        debug_assert_eq!(INTERLEAVED, block_pairs == 1);
        let len = if INTERLEAVED { pairs } else { block_pairs };
        let mut first_pair = 0;
        while first_pair < pairs {
            let first = start + 2 * first_pair;
            let run = Run {
                left: 0..len,
                channels: [first, first + len],
                first_pair,
            };
            // SAFETY: `pairs` is a multiple of `len`, so the run lies among the channels that turn.
            unsafe { self.finish::<V, 2, INTERLEAVED>(run, pass) };
            first_pair += len;
        }
        if 2 * pairs == head_dim {
            return;
        }
        for rest in [0..start, start + 2 * pairs..head_dim] {
            let run = Run {
                left: 0..rest.len(),
                channels: [rest.start],
                first_pair: 0,
            };
            // SAFETY: the run lies in `0..head_dim`.
            unsafe { self.finish::<V, 1, false>(run, pass) }
        }
    }

    /// # Safety
    ///
    /// The type's contract must hold, the CPU support `V`, and the run lie inside the head.
    #[inline(always)]
    unsafe fn finish<V: Vector<Float = T::Float>, const N: usize, const INTERLEAVED: bool>(
        &self,
        mut run: Run<N>,
        pass: &mut Pass<T::Float>,
    ) {
        // SAFETY: a CPU with `V` has the narrower vectors, and only one lane meets other steps than 1.
        unsafe {
            if self.steps == [1, 1] {
                self.advance::<V, N, INTERLEAVED>(&mut run, pass);
                if run.left.is_empty() {
                    return;
                }
                if V::Narrower::LANES > 1 {
                    self.advance::<V::Narrower, N, INTERLEAVED>(&mut run, pass);
                }
            }
            self.advance::<Scalar<_>, N, INTERLEAVED>(&mut run, pass);
        }
    }

    /// Does as many elements of the run as fill whole vectors.
    ///
    /// # Safety
    ///
    /// That of [`Self::finish`], and both steps must be 1 unless `V` has one lane. What the run has
    /// done must be a multiple of the lanes.
    #[inline(always)]
    unsafe fn advance<V: Vector<Float = T::Float>, const N: usize, const INTERLEAVED: bool>(
        &self,
        run: &mut Run<N>,
        pass: &mut Pass<T::Float>,
    ) {
        debug_assert!(run.left.start.is_multiple_of(V::LANES));
        while run.left.start + V::LANES <= run.left.end {
            let i = run.left.start;
            run.left.start += V::LANES;
            let (pair, in_weights) = (run.first_pair + i, run.channels.map(|first| first + i));
            let channels: [usize; N] = match INTERLEAVED {
                true => std::array::from_fn(|member| run.channels[0] + 2 * i + member),
                false => in_weights,
            };
            if V::LANES > 1 {
                self.prefetch::<V, N>(pass, run.channels[0] + N * i);
            }
            // SAFETY: a vector's worth of the run is left, so every channel and pair is the head's.
            // The lanes divide both `i` and `PARTIAL_SUMS`, so a vector of sums ends inside them.
            unsafe {
                let x = load::<T, V, N, INTERLEAVED>(self.x, self.steps[0], channels);
                let g = load::<T, V, N, INTERLEAVED>(self.g, self.steps[1], channels);
                let back = self.rotate_back(g, pair);
                let (mut normed, mut of_x) = (x, back);
                match pass {
                    Pass::WithoutNorm => {}
                    Pass::Sum(PartialSums([squares, products])) => {
                        let squares = squares.as_mut_ptr().add(i % PARTIAL_SUMS);
                        let products = products.as_mut_ptr().add(i % PARTIAL_SUMS);
                        let mut sums = [V::load(squares), V::load(products)];
                        for m in 0..N {
                            let of_unit = back[m].mul(V::load(self.weights.add(in_weights[m])));
                            sums = [x[m].mul_add(x[m], sums[0]), of_unit.mul_add(x[m], sums[1])];
                        }
                        sums[0].store(squares);
                        sums[1].store(products);
                        continue;
                    }
                    Pass::WithNorm(Means { factor, along }) => {
                        let (factor, against) = (V::splat(*factor), V::splat(-*along));
                        for m in 0..N {
                            let weight = V::load(self.weights.add(in_weights[m]));
                            let unit = x[m].mul(factor);
                            add_product(self.of_weights.add(in_weights[m]), back[m], unit);
                            normed[m] = unit.mul(weight);
                            of_x[m] = unit.mul_add(against, back[m].mul(weight)).mul(factor);
                        }
                    }
                }
                if let (Some([of_cos, of_sin]), &[a, b], &[g_a, g_b]) =
                    (self.of_angles, &normed[..], &g[..])
                {
                    let [cos_scale, sin_scale] = self.scales;
                    let by_cos = g_a.mul_add(a, g_b.mul(b));
                    let by_sin = g_b.mul_sub(a, g_a.mul(b));
                    add_product(of_cos.add(pair), by_cos, V::splat(cos_scale));
                    add_product(of_sin.add(pair), by_sin, V::splat(sin_scale));
                }
                if !self.of_x.is_null() {
                    store::<T, V, N, INTERLEAVED>(of_x, self.of_x, channels);
                }
            }
        }
    }

    /// Asks for `N` vectors of the next head from `channel` on, of what this pass is first to touch.
    #[inline(always)]
    fn prefetch<V: Vector, const N: usize>(&self, pass: &Pass<T::Float>, channel: usize) {
        let [to_x, to_g, to_of_x] = self.to_next_head;
        for line in 0..(N * V::LANES * size_of::<T>()).div_ceil(CACHE_LINE) {
            let channel = channel + line * CACHE_LINE / size_of::<T>();
            if !matches!(pass, Pass::WithNorm(_)) {
                prefetch(self.x.wrapping_add(channel + to_x));
                prefetch(self.g.wrapping_add(channel + to_g));
            }
            if !matches!(pass, Pass::Sum(_)) && !self.of_x.is_null() {
                prefetch(self.of_x.wrapping_add(channel + to_of_x));
            }
        }
    }

    /// Rotates pairs by the opposite angle, and leaves single channels as they are.
    ///
    /// # Safety
    ///
    /// The type's contract must hold. If `N` is 2, the head must have a vector of pairs from `pair`.
    #[inline(always)]
    unsafe fn rotate_back<V: Vector<Float = T::Float>, const N: usize>(
        &self,
        mut g: [V; N],
        pair: usize,
    ) -> [V; N] {
        if let [a, b] = &mut g[..] {
            // SAFETY: the table has those pairs, and a `V` exists, so the CPU supports it.
            unsafe {
                let cos = V::load(self.angles[0].add(pair)).mul(V::splat(self.scales[0]));
                let sin = V::load(self.angles[1].add(pair)).mul(V::splat(self.scales[1]));
                (*a, *b) = (a.mul_add(cos, b.mul(sin)), b.mul_sub(cos, a.mul(sin)));
            }
        }
        g
    }
}

/// Reads a vector for each member of a pair. Those of the first pair are at `channels`.
///
/// # Safety
///
/// The CPU must support `V`, and `head` hold those channels `step` apart. `step` must be 1 unless
/// `V` has one lane, and `N` be 2 if `INTERLEAVED`.
#[inline(always)]
unsafe fn load<T: Element, V: Vector<Float = T::Float>, const N: usize, const INTERLEAVED: bool>(
    head: *const T,
    step: usize,
    channels: [usize; N],
) -> [V; N] {
    debug_assert!(step == 1 || V::LANES == 1);
    let step = if V::LANES == 1 { step } else { 1 };
    // SAFETY: interleaved pairs fill two vectors from the first channel on, and otherwise each
    // member fills one from its own. Only bf16 is read as packed.
    unsafe {
        let first = head.add(channels[0] * step);
        let members = match (INTERLEAVED && V::LANES > 1, T::FORMAT) {
            (false, _) => [V::load(first), V::load(head.add(channels[N - 1] * step))],
            (true, Format::BF16) => V::load_packed(first),
            (true, _) => V::unzip([V::load(first), V::load(first.add(V::LANES))]),
        };
        std::array::from_fn(|member| members[member])
    }
}

/// Writes what [`load`] reads with a step of 1.
///
/// # Safety
///
/// `head` must be valid for writing those channels, and `N` be 2 if `INTERLEAVED`.
#[inline(always)]
unsafe fn store<
    T: Element,
    V: Vector<Float = T::Float>,
    const N: usize,
    const INTERLEAVED: bool,
>(
    members: [V; N],
    head: *mut T,
    channels: [usize; N],
) {
    // SAFETY: a `V` exists, so the CPU supports it, and the channels are those of `load`.
    unsafe {
        let (first, both) = (head.add(channels[0]), [members[0], members[N - 1]]);
        match (INTERLEAVED, T::FORMAT) {
            (false, _) => {
                for (member, channel) in members.into_iter().zip(channels) {
                    member.store(head.add(channel));
                }
            }
            (true, Format::BF16) => V::store_packed(both, first),
            (true, _) => {
                let [low, high] = V::zip(both);
                low.store(first);
                high.store(first.add(V::LANES));
            }
        }
    }
}

/// Adds `a * b` to a vector in memory.
///
/// # Safety
///
/// `sums` must be valid for reading and writing a vector.
#[inline(always)]
unsafe fn add_product<V: Vector>(sums: *mut V::Float, a: V, b: V) {
    // SAFETY: a `V` exists, so the CPU supports it, and `sums` holds one.
    unsafe { a.mul_add(b, V::load(sums)).store(sums) }
}
