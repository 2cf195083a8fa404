//! The arithmetic of the backward pass, on one head of a few tokens.
//!
//! Each vector of channels goes through all of the tokens, so that its weights and their gradients
//! stay in registers.

use std::ops::Range;

use crate::ops::Channels;
use crate::ops::cpu::memory::{CACHE_LINE, prefetch};
use crate::ops::cpu::norm::factor;
use crate::ops::cpu::vector::{Element, Float, Scalar, Vector};
use crate::ops::plan::Format;

/// Few enough that a head of them stays in the first-level cache from one pass to the next.
pub(super) const MAX_TOKENS: usize = 8;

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

/// What a norm's gradient needs of all the channels that it is taken over, for each token.
pub(super) struct Means<F> {
    factors: [F; MAX_TOKENS],
    /// `-mean(back * weight * unit)`, which cancels the part of the gradient along `x`.
    against: [F; MAX_TOKENS],
}

impl<F: Float> Means<F> {
    /// Each norm is over `width` channels.
    ///
    /// # Safety
    ///
    /// The CPU must support `V`.
    #[inline(always)]
    pub unsafe fn of<V: Vector<Float = F>>(
        sums: &[PartialSums<F>; MAX_TOKENS],
        width: usize,
        eps: F,
    ) -> Self {
        let (mut totals, width) = ([[eps; MAX_TOKENS]; 2], F::nearest(width as f64));
        for (token, PartialSums(sums)) in sums.iter().enumerate() {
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
                    totals[token] = vectors[0].sum();
                }
            }
        }
        // A loop of its own, so that the roots and divisions are vectorised.
        let [mut factors, mut against] = totals;
        for (squares, products) in std::iter::zip(&mut factors, &mut against) {
            *squares = factor(*squares, width, eps);
            *products = -*products * *squares / width;
        }
        Self { factors, against }
    }
}

/// What is done to each channel. The variant is a constant wherever [`Head::run`] is inlined.
pub(super) enum Pass<'a, F> {
    /// Writes the gradients of a head that has no norm.
    WithoutNorm,
    /// Adds to each token's sums, and writes nothing else.
    Sum(&'a mut [PartialSums<F>; MAX_TOKENS]),
    /// Writes the gradients of a head that has a norm.
    WithNorm(&'a Means<F>),
}

/// Where one head of a tensor lies in each token.
#[derive(Clone, Copy)]
pub(super) struct Rows<T> {
    pub first: *mut T,
    pub token: usize,
    pub channel: usize,
    /// Leads to the head that is run next, to prefetch it. It may wrap, and lead anywhere.
    pub ahead: usize,
}

/// One head of at most [`MAX_TOKENS`] tokens. The names are those of the formulas in `mod.rs`.
///
/// To run it, each pointer must be valid for the head's channels or pairs in each token. The `of_`
/// pointers must be valid for writing, and overlap neither each other nor anything that is read.
pub(super) struct Head<T: Element> {
    pub channels: Channels,
    pub tokens: usize,
    pub x: Rows<T>,
    pub g: Rows<T>,
    /// Its channels are adjacent.
    pub of_x: Option<Rows<T>>,
    /// The first token's cosines and sines.
    pub angles: [*const T::Float; 2],
    pub of_angles: Option<[*mut T::Float; 2]>,
    /// From one token to the next, in both of those.
    pub row_stride: usize,
    pub scales: [T::Float; 2],
    /// These two are in the order of `weight_index`. [`Pass::WithoutNorm`] uses neither.
    pub weights: *const T::Float,
    pub of_weights: *mut T::Float,
}

/// Adjacent pairs if `N` is 2, or adjacent channels that are not rotated if it is 1.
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
    /// The head's pointers must be valid, and the CPU support `V`. `INTERLEAVED` is `block_pairs == 1`.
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
            // SAFETY: `pairs` is a multiple of `len`, so the run lies among the rotated channels.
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
    /// The head's pointers must be valid, the CPU support `V`, and the run lie inside the head.
    #[inline(always)]
    unsafe fn finish<V: Vector<Float = T::Float>, const N: usize, const INTERLEAVED: bool>(
        &self,
        mut run: Run<N>,
        pass: &mut Pass<T::Float>,
    ) {
        // SAFETY: a CPU with `V` has the narrower vectors, whose lanes divide those of `V`. Channels
        // that are not adjacent go only to `Scalar`.
        unsafe {
            if (self.x.channel, self.g.channel) == (1, 1) {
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
    /// The head's pointers must be valid, the CPU support `V`, and the run lie inside the head.
    /// Channels must be adjacent unless `V` has one lane, and what is done must fill whole vectors.
    #[inline(always)]
    unsafe fn advance<V: Vector<Float = T::Float>, const N: usize, const INTERLEAVED: bool>(
        &self,
        run: &mut Run<N>,
        pass: &mut Pass<T::Float>,
    ) {
        debug_assert!(run.left.start.is_multiple_of(V::LANES) && self.tokens <= MAX_TOKENS);
        while run.left.start + V::LANES <= run.left.end {
            let i = run.left.start;
            run.left.start += V::LANES;
            let in_weights = run.channels.map(|first| first + i);
            let channels: [usize; N] = match INTERLEAVED {
                true => std::array::from_fn(|member| run.channels[0] + 2 * i + member),
                false => in_weights,
            };
            // SAFETY: a vector's worth of the run is left, so every channel and pair is the head's,
            // and the loop stays within its tokens. The lanes divide both `i` and `PARTIAL_SUMS`, so
            // a vector of sums ends inside them.
            unsafe {
                let [mut weights, mut of_weights] = [[V::splat(0.0.into()); N]; 2];
                for m in 0..N {
                    if !matches!(pass, Pass::WithoutNorm) {
                        weights[m] = V::load(self.weights.add(in_weights[m]));
                    }
                    if matches!(pass, Pass::WithNorm(_)) {
                        of_weights[m] = V::load(self.of_weights.add(in_weights[m]));
                    }
                }
                let starts_line = (i * size_of::<T>() * if INTERLEAVED { 2 } else { 1 })
                    .is_multiple_of(CACHE_LINE);
                for token in 0..self.tokens {
                    if V::LANES > 1 && starts_line {
                        self.prefetch::<V, N, INTERLEAVED>(pass, token, channels);
                    }
                    let pair = token * self.row_stride + run.first_pair + i;
                    let x = self.x.load::<V, N, INTERLEAVED>(token, channels);
                    let g = self.g.load::<V, N, INTERLEAVED>(token, channels);
                    let back = self.rotate_back(g, pair);
                    let (mut normed, mut of_x) = (x, back);
                    match pass {
                        Pass::WithoutNorm => {}
                        Pass::Sum(sums) => {
                            let PartialSums([squares, products]) = sums.get_unchecked_mut(token);
                            let squares = squares.as_mut_ptr().add(i % PARTIAL_SUMS);
                            let products = products.as_mut_ptr().add(i % PARTIAL_SUMS);
                            let mut sums = [V::load(squares), V::load(products)];
                            for m in 0..N {
                                let of_unit = back[m].mul(weights[m]);
                                sums =
                                    [x[m].mul_add(x[m], sums[0]), of_unit.mul_add(x[m], sums[1])];
                            }
                            sums[0].store(squares);
                            sums[1].store(products);
                            continue;
                        }
                        Pass::WithNorm(means) => {
                            let factor = V::splat(*means.factors.get_unchecked(token));
                            let against = V::splat(*means.against.get_unchecked(token));
                            for m in 0..N {
                                let unit = x[m].mul(factor);
                                of_weights[m] = back[m].mul_add(unit, of_weights[m]);
                                normed[m] = unit.mul(weights[m]);
                                of_x[m] =
                                    unit.mul_add(against, back[m].mul(weights[m])).mul(factor);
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
                    if let Some(rows) = self.of_x {
                        rows.store::<V, N, INTERLEAVED>(of_x, token, channels);
                    }
                }
                if matches!(pass, Pass::WithNorm(_)) {
                    for m in 0..N {
                        of_weights[m].store(self.of_weights.add(in_weights[m]));
                    }
                }
            }
        }
    }

    /// Prefetches the same channels of the next head, in the tensors that this pass touches first.
    #[inline(always)]
    fn prefetch<V: Vector, const N: usize, const INTERLEAVED: bool>(
        &self,
        pass: &Pass<T::Float>,
        token: usize,
        mut channels: [usize; N],
    ) {
        let mut lines = N;
        if INTERLEAVED {
            channels[N - 1] = channels[0] + V::LANES;
            lines = (N * V::LANES * size_of::<T>()).div_ceil(CACHE_LINE);
        }
        let ask = |rows: Rows<T>| {
            let next = rows
                .first
                .wrapping_add(token * rows.token)
                .wrapping_add(rows.ahead);
            for &channel in &channels[..lines] {
                prefetch(next.wrapping_add(channel));
            }
        };
        if !matches!(pass, Pass::WithNorm(_)) {
            ask(self.x);
            ask(self.g);
        }
        if let (Pass::WithoutNorm | Pass::WithNorm(_), Some(of_x)) = (pass, self.of_x) {
            ask(of_x);
        }
    }

    /// Rotates pairs by the opposite angle, and leaves single channels as they are.
    ///
    /// # Safety
    ///
    /// If `N` is 2, both `angles` must hold a vector from `pair` on.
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

impl<T: Element> Rows<T> {
    /// Reads a vector for each member of a pair. Those of the first pair are at `channels`.
    ///
    /// # Safety
    ///
    /// The CPU must support `V`, and the token have those channels. They must be adjacent unless `V`
    /// has one lane, and `N` be 2 if `INTERLEAVED`.
    #[inline(always)]
    unsafe fn load<V: Vector<Float = T::Float>, const N: usize, const INTERLEAVED: bool>(
        self,
        token: usize,
        channels: [usize; N],
    ) -> [V; N] {
        debug_assert!(self.channel == 1 || V::LANES == 1);
        let step = if V::LANES == 1 { self.channel } else { 1 };
        // SAFETY: interleaved pairs fill two vectors from the first channel on, and otherwise each
        // member fills one from its own. Only bf16 is read as packed.
        unsafe {
            let head = self.first.add(token * self.token);
            let first = head.add(channels[0] * step);
            let members = match (INTERLEAVED && V::LANES > 1, T::FORMAT) {
                (false, _) => [V::load(first), V::load(head.add(channels[N - 1] * step))],
                (true, Format::BF16) => V::load_packed(first),
                (true, _) => V::unzip([V::load(first), V::load(first.add(V::LANES))]),
            };
            std::array::from_fn(|member| members[member])
        }
    }

    /// Writes what [`Self::load`] reads.
    ///
    /// # Safety
    ///
    /// The token must have those channels, adjacent and valid for writing. `N` must be 2 if
    /// `INTERLEAVED`.
    #[inline(always)]
    unsafe fn store<V: Vector<Float = T::Float>, const N: usize, const INTERLEAVED: bool>(
        self,
        members: [V; N],
        token: usize,
        channels: [usize; N],
    ) {
        // SAFETY: a `V` exists, so the CPU supports it. Interleaved pairs fill two vectors from the
        // first channel on, and otherwise each member fills one from its own. Only bf16 is packed.
        unsafe {
            let head = self.first.add(token * self.token);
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
