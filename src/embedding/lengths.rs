//! Finds the length of each request in a call, for frequencies that depend on it.
//!
//! Nothing changes up to the trained length. Past it, these rules need no state:
//!
//! 1. A row's length is its own largest id plus one.
//! 2. A row that starts at `first > 0` continues a cache, which is stale if `first` tokens have other
//!    frequencies than the whole row. That is an error.
//! 3. A packed row shows no boundaries, so it is an error if its ids ever fall. So is a lone row
//!    that jumps to other frequencies, which is how a server packs a new request before a long one.
//! 4. A stated length skips these checks.

use candle_core::{DType, Result, Tensor, bail};

use super::positions::without_repeats;
use crate::frequencies::Spec;
use crate::ops::PositionIds;

const ADVICE: &str = "State each request's final length from its first token on, with \
    `Positions::from(positions).with_seq_len(length)`, or with `with_seq_lens(&[(tokens, length), ..])` \
    for a batch, or use `pinned(length)` for one length in all calls";

/// What the caller says of the lengths of the sequences in a call.
#[derive(Clone, Copy, Debug)]
pub(super) enum Lengths<'a> {
    Unstated,
    One(usize),
    PerRequest(&'a [Span]),
}

/// A number of consecutive tokens in `[batch, tokens]`, and the length of their sequence.
pub(super) type Span = (usize, usize);

impl Lengths<'_> {
    /// This holds for every rope type, so that a change of type brings no new error.
    pub fn check_coverage(self, ids: &PositionIds) -> Result<()> {
        if let (Self::PerRequest(requests), Some([batch, tokens])) = (self, ids.counts()) {
            let covered: u128 = requests.iter().map(|&(tokens, _)| tokens as u128).sum();
            if covered != batch as u128 * tokens as u128 || covered > usize::MAX as u128 {
                bail!(
                    "rope: `with_seq_lens` takes a (tokens, length) for each request, and the \
                     tokens must add up to those of the positions, [{batch}, {tokens}], got {covered}"
                )
            }
        }
        Ok(())
    }

    /// The requests of a call, in order. A lone one stands for all of its tokens.
    pub fn requests(self, ids: &PositionIds, spec: &Spec) -> Result<Vec<Span>> {
        let counted = |first: i64, tokens: usize| {
            let length = usize::try_from(first).map_or(usize::MAX, |x| x.saturating_add(tokens));
            check_cache(spec, first, length).map(|()| (tokens, length))
        };
        match (self, ids) {
            (Self::One(length), _) => Ok(vec![(1, length)]),
            (Self::PerRequest(requests), _) => Ok(requests.to_vec()),
            // The table refuses ids of a wrong rank.
            _ if ids.counts().is_none_or(|counts| counts.contains(&0)) => Ok(Vec::new()),
            (_, &PositionIds::Range { start, tokens }) => Ok(vec![counted(start, tokens)?]),
            (_, PositionIds::Offsets { offsets, tokens }) => {
                let offsets = offsets.to_vec1::<i64>()?.into_iter();
                offsets.map(|first| counted(first, *tokens)).collect()
            }
            (_, PositionIds::Tensor(ids)) if ids.device().is_cpu() => rows_of(ids, spec),
            (_, PositionIds::Tensor(ids)) => bail!(
                "rope: this model's frequencies depend on the sequence length, and position ids on \
                 {:?} are never read back. {ADVICE}",
                ids.device().location()
            ),
        }
    }
}

/// A request for each row of ids that are on the host and not empty.
fn rows_of(ids: &Tensor, spec: &Spec) -> Result<Vec<Span>> {
    if !matches!(
        ids.dtype(),
        DType::U32 | DType::I32 | DType::I64 | DType::F32
    ) {
        // The table refuses these.
        return Ok(Vec::new());
    }
    let mut distinct = without_repeats(ids)?.to_dtype(DType::I64)?;
    while distinct.rank() < 3 {
        distinct = distinct.unsqueeze(0)?;
    }
    let (axes, batch, tokens) = distinct.dims3()?;
    let values = distinct.flatten_all()?.to_vec1::<i64>()?;
    let request = |row: usize| {
        let on_axis = |axis: usize| &values[(axis * batch + row) * tokens..][..tokens];
        let largest = (0..axes).flat_map(on_axis).copied().max().unwrap_or(0);
        let length = length_to(largest);
        if spec.regime(length) != 0 {
            // The rows and columns of an image fall and jump within one sequence; its time does not.
            let time = on_axis(0);
            check_one_sequence(spec, time, length, axes == 1 && batch == 1)?;
            check_cache(spec, time[0], length)?;
        }
        Ok((ids.dims()[ids.rank() - 1], length))
    };
    (0..batch).map(request).collect()
}

/// The length of a sequence whose largest id is this.
fn length_to(id: i64) -> usize {
    usize::try_from(id.max(0)).map_or(usize::MAX, |id| id.saturating_add(1))
}

fn check_cache(spec: &Spec, first: i64, length: usize) -> Result<()> {
    if first > 0 && spec.regime(length_to(first - 1)) != spec.regime(length) {
        bail!(
            "rope: this model's frequencies depend on the sequence length, and those of {length} \
             tokens differ from those of the {first} tokens before this call, whose cached keys \
             would be stale. {ADVICE}"
        )
    }
    Ok(())
}

fn check_one_sequence(spec: &Spec, ids: &[i64], length: usize, is_alone: bool) -> Result<()> {
    let jumps = |from: i64, to: i64| {
        is_alone && to.abs_diff(from) > 1 && spec.regime(length_to(from)) != spec.regime(length)
    };
    let mut steps = ids.windows(2).map(|pair| (pair[0], pair[1]));
    if let Some((from, to)) = steps.find(|&(from, to)| to < from || jumps(from, to)) {
        bail!(
            "rope: this model's frequencies depend on the sequence length, and a row of ids that \
             passes the trained length goes from {from} to {to}, so it may hold several sequences. \
             {ADVICE}"
        )
    }
    Ok(())
}
