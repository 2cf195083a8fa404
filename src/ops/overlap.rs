//! Decides whether strided views of one storage share an element.
//!
//! Two views meet when `sum(stride * index)` can equal the distance between their offsets: a
//! bounded integer equation. Solving it from the largest stride down leaves one or two candidates
//! at each step for the nested layouts of real tensors, packed QKV included.

/// That of a paged cache with packed channels. Other views have a dimension of size 1.
pub(super) const RANK: usize = 5;
/// Steps allowed beyond one for each element, so the search never outgrows the rotation.
const SPARE_STEPS: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Overlap {
    No,
    Yes,
    /// The search ran out of steps.
    Undecided,
}

/// A view that lies inside its storage, so that no offset overflows.
#[derive(Clone, Copy, Debug)]
pub(super) struct View {
    pub offset: usize,
    pub dims: [usize; RANK],
    pub strides: [usize; RANK],
}

/// `stride * x`, for some `x` in `min..=max`.
#[derive(Clone, Copy, Default)]
struct Term {
    stride: i64,
    min: i64,
    max: i64,
}

impl View {
    /// Whether two different indices name one element.
    #[inline]
    pub fn overlaps_itself(&self) -> Overlap {
        // Nearly every tensor is nested in one of these two orders.
        let order = match self.strides[1] < self.strides[2] {
            true => [4, 3, 1, 2, 0],
            false => [4, 3, 2, 1, 0],
        };
        if self.is_nested(order) {
            return Overlap::No;
        }
        self.search_itself()
    }

    #[inline(never)]
    fn search_itself(&self) -> Overlap {
        let mut order = std::array::from_fn(|i| i);
        order.sort_unstable_by_key(|&i| self.strides[i]);
        if self.dims.contains(&0) || self.is_nested(order) {
            return Overlap::No;
        }
        if (0..RANK).any(|i| self.dims[i] > 1 && self.strides[i] == 0) {
            return Overlap::Yes;
        }
        // The unknowns are the differences between the two indices.
        let mut terms = self.terms().map(|term| Term {
            min: -term.max,
            ..term
        });
        terms.sort_unstable_by_key(|term| -term.stride);
        let mut steps = self.steps();
        // Some dimension is the first to differ, and by symmetry its difference is positive.
        for first in 0..RANK {
            terms[first].min = 1;
            if terms[first].max > 0 {
                match solve(&terms[first..], 0, &mut steps) {
                    Overlap::No => {}
                    found => return found,
                }
            }
        }
        Overlap::No
    }

    /// Whether the two views have an element in common.
    pub fn overlaps(&self, other: &Self) -> Overlap {
        if self.dims.contains(&0) || other.dims.contains(&0) {
            return Overlap::No;
        }
        let mut terms = [Term::default(); 2 * RANK];
        terms[..RANK].copy_from_slice(&self.terms());
        terms[RANK..].copy_from_slice(&other.terms().map(|term| Term {
            min: -term.max,
            max: 0,
            ..term
        }));
        terms.sort_unstable_by_key(|term| -term.stride);
        // Terms of one stride act as one, which is what keeps the search from branching.
        let mut last = 0;
        for i in 1..terms.len() {
            if terms[i].stride == terms[last].stride {
                terms[last].min += terms[i].min;
                terms[last].max += terms[i].max;
            } else {
                last += 1;
                terms[last] = terms[i];
            }
        }
        let distance = other.offset as i64 - self.offset as i64;
        solve(&terms[..=last], distance, &mut self.steps())
    }

    /// Whether each stride steps over all that those before it in `order` reach.
    #[inline]
    fn is_nested(&self, order: [usize; RANK]) -> bool {
        let mut reach = 0usize;
        order.into_iter().all(|i| {
            let (steps, stride) = (self.dims[i].saturating_sub(1), self.strides[i]);
            let is_clear = steps == 0 || stride > reach;
            // This wraps only for an empty view, which has no overlap to miss.
            reach = reach.wrapping_add(steps.wrapping_mul(stride));
            is_clear
        })
    }

    fn terms(&self) -> [Term; RANK] {
        std::array::from_fn(|i| match (self.dims[i], self.strides[i]) {
            (1, _) | (_, 0) => Term::default(),
            (dim, stride) => Term {
                stride: stride as i64,
                min: 0,
                max: dim as i64 - 1,
            },
        })
    }

    fn steps(&self) -> u64 {
        SPARE_STEPS.saturating_add(self.dims.iter().product::<usize>() as u64)
    }
}

/// Whether `terms`, in order of falling stride, can add up to `target`.
fn solve(terms: &[Term], target: i64, steps: &mut u64) -> Overlap {
    let Some((term, rest)) = terms.split_first().filter(|(term, _)| term.stride > 0) else {
        return if target == 0 {
            Overlap::Yes
        } else {
            Overlap::No
        };
    };
    let lowest: i64 = rest.iter().map(|term| term.stride * term.min).sum();
    let highest: i64 = rest.iter().map(|term| term.stride * term.max).sum();
    let min = term.min.max(-(highest - target).div_euclid(term.stride));
    let max = term.max.min((target - lowest).div_euclid(term.stride));
    for x in min..=max {
        if *steps == 0 {
            return Overlap::Undecided;
        }
        *steps -= 1;
        match solve(rest, target - x * term.stride, steps) {
            Overlap::No => {}
            found => return found,
        }
    }
    Overlap::No
}
