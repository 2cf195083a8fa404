//! Describes a table of cosines and sines, and how its angles stay exact without f64.
//!
//! A frequency is held as a 64-bit fraction of a turn. Multiplying it by a position wraps around,
//! which drops the whole turns exactly and leaves a small angle for f32 to finish.

use std::f64::consts::TAU;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};

/// Where each buffer stands in [`Buffers`](super::storage::Buffers) and in a kernel's arguments.
pub(super) mod buffer {
    pub const TABLE: usize = 0;
    pub const IDS: usize = 1;
}

/// How far each pair of each token rotates for one step along its axis.
#[derive(Clone, Debug)]
pub(crate) struct Angles {
    /// In the order of `[batch, tokens]`. There is one, unless requests differ in frequencies.
    pub(super) segments: Vec<Segment>,
    pub(super) axes: Vec<usize>,
    /// One more than the largest of `axes`.
    pub axis_count: usize,
}

/// Consecutive tokens that have the same frequencies.
#[derive(Clone, Debug)]
pub(super) struct Segment {
    /// The index in `[batch, tokens]` at which the next segment starts.
    pub end: usize,
    pub steps: Arc<Steps>,
    /// What the cosines and sines are multiplied by.
    pub scale: f64,
}

/// The frequency of each pair, in three units.
#[derive(Debug)]
pub(super) struct Steps {
    pub radians: Vec<f64>,
    /// In units of 2^-64 turn, without whole turns: for the whole part of a position.
    pub fine: Vec<u64>,
    /// In units of 2^-32 turn, with whole turns: for the fractional part of a position.
    pub coarse: Vec<u64>,
}

impl Angles {
    /// The same frequencies for every token.
    pub fn new(radians: &[f64], axes: &[usize]) -> Self {
        let fixed_point = |fraction_bits: i32| {
            let period = 2f64.powi(64 - fraction_bits);
            let convert = |radians: &f64| {
                ((radians / TAU % period) * 2f64.powi(fraction_bits)).round() as i128 as u64
            };
            radians.iter().map(convert).collect()
        };
        let steps = Steps {
            radians: radians.to_vec(),
            fine: fixed_point(64),
            coarse: fixed_point(32),
        };
        Self {
            segments: vec![Segment {
                end: usize::MAX,
                steps: Arc::new(steps),
                scale: 1.0,
            }],
            axis_count: axes.iter().max().map_or(1, |axis| axis + 1),
            axes: axes.to_vec(),
        }
    }

    /// Gives the next `tokens` tokens of each part the frequencies of its angles, which come from
    /// [`Self::new`] with these axes, and its scale. Any tokens that are left have our own.
    pub fn mixed<'a>(&self, parts: impl IntoIterator<Item = (usize, &'a Self, f64)>) -> Self {
        let mut end = 0;
        let segments = parts.into_iter().map(|(tokens, angles, scale)| {
            assert_eq!(angles.axes.len(), self.axes.len());
            end += tokens;
            let steps = angles.segments[0].steps.clone();
            Segment { end, steps, scale }
        });
        Self {
            segments: segments.chain([self.segments[0].clone()]).collect(),
            ..self.clone()
        }
    }

    /// Whether some row of the table does not lie on the unit circle.
    pub fn is_scaled(&self) -> bool {
        self.segments.iter().any(|segment| segment.scale != 1.0)
    }

    /// The same angles, with the reciprocal of each scale.
    pub fn with_reciprocal_scales(&self) -> Self {
        let mut angles = self.clone();
        for segment in &mut angles.segments {
            segment.scale = segment.scale.recip();
        }
        angles
    }

    /// The segment of the token at this index of `[batch, tokens]`.
    #[inline]
    pub(super) fn segment(&self, index: usize) -> &Segment {
        &self.segments[self
            .segments
            .partition_point(|segment| segment.end <= index)]
    }
}

/// The position of each token.
#[derive(Clone, Debug)]
pub(crate) enum PositionIds {
    /// `start + t` on every axis.
    Range { start: i64, tokens: usize },
    /// `offsets[b] + t` on every axis, for i64 `offsets` of shape `[batch]`.
    Offsets { offsets: Tensor, tokens: usize },
    /// `[tokens]`, `[batch, tokens]` or `[axes, batch, tokens]`, in u32, i32, i64 or f32.
    Tensor(Tensor),
}

impl PositionIds {
    /// The number of rows, and of tokens in each, unless the ids have no valid shape.
    pub fn counts(&self) -> Option<[usize; 2]> {
        match self {
            Self::Range { tokens, .. } => Some([1, *tokens]),
            Self::Offsets { offsets, tokens } => Some([offsets.elem_count(), *tokens]),
            Self::Tensor(ids) => match *ids.dims() {
                [tokens] => Some([1, tokens]),
                [batch, tokens] | [_, batch, tokens] => Some([batch, tokens]),
                _ => None,
            },
        }
    }

    /// Refuses `[axes, tokens]`, which reads as a batch, unless that is the size of the batch.
    pub fn check_batch(&self, angles: &Angles, batch: usize) -> Result<()> {
        if let Self::Tensor(ids) = self
            && let &[rows, tokens] = ids.dims()
            && rows == angles.axis_count
            && ![1, batch].contains(&rows)
        {
            bail!(
                "rope: position ids of two dimensions are [batch, tokens], and must have 1 row or \
                 one for each of the {batch} in the batch, got {:?}; if the rows are the {rows} \
                 axes, they need a batch dimension, as [{rows}, 1, {tokens}]",
                ids.dims()
            )
        }
        Ok(())
    }

    /// Puts ids that are on the host where `device` can read them.
    pub fn upload(mut self, device: &Device) -> Result<Self> {
        if let Self::Offsets { offsets: ids, .. } | Self::Tensor(ids) = &mut self
            // No kernel reads empty ids, and Metal has no buffer of zero bytes.
            && ids.device().is_cpu()
            && ids.elem_count() > 0
        {
            super::check_upload(device)?;
            *ids = ids.to_device(device)?;
        }
        Ok(self)
    }

    pub(super) fn tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Range { .. } => None,
            Self::Offsets { offsets: ids, .. } | Self::Tensor(ids) => Some(ids),
        }
    }
}

/// The type of the ids in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u64)]
pub(super) enum IdKind {
    Absent = 0,
    U32 = 1,
    I64 = 2,
    F32 = 3,
    I32 = 4,
}

/// A checked table.
///
/// A token's position is its id, if there are ids, plus `start + step * token`.
#[derive(Clone, Copy, Debug)]
pub(super) struct TablePlan {
    pub batch: usize,
    pub tokens: usize,
    pub pairs: usize,
    pub start: i64,
    pub step: i64,
    pub id_kind: IdKind,
    pub id_offset: usize,
    pub axis_stride: usize,
    pub batch_stride: usize,
    pub token_stride: usize,
}

impl TablePlan {
    pub fn new(angles: &Angles, ids: &PositionIds, device: &Device) -> Result<Self> {
        let (start, step, [axes, batch, tokens], strides) = match ids {
            PositionIds::Range { start, tokens } => (*start, 1, [1, 1, *tokens], [0; 3]),
            PositionIds::Offsets { offsets, tokens } => (
                0,
                1,
                [1, offsets.dims1()?, *tokens],
                [0, offsets.stride()[0], 0],
            ),
            PositionIds::Tensor(ids) if (1..=3).contains(&ids.rank()) => {
                let (mut dims, mut strides) = ([1; 3], [0; 3]);
                dims[3 - ids.rank()..].copy_from_slice(ids.dims());
                strides[3 - ids.rank()..].copy_from_slice(ids.stride());
                (0, 0, dims, strides)
            }
            PositionIds::Tensor(ids) => bail!(
                "rope: position ids must be [tokens], [batch, tokens] or [axes, batch, tokens], \
                 got {:?}",
                ids.dims()
            ),
        };
        if axes != 1 && axes < angles.axis_count {
            bail!(
                "rope: position ids must have {} axes, got {axes}",
                angles.axis_count
            )
        }
        let tensor = ids.tensor();
        let is_read = batch > 0 && tokens > 0;
        if let Some(ids) = tensor.filter(|ids| is_read && !ids.device().same_device(device)) {
            bail!(
                "rope: position ids must be on the CPU or on the embedding's device, {device:?}, \
                 got {:?}",
                ids.device()
            )
        }
        Ok(Self {
            batch,
            tokens,
            pairs: angles.axes.len(),
            start,
            step,
            id_kind: match tensor.map(Tensor::dtype) {
                None => IdKind::Absent,
                Some(DType::U32) => IdKind::U32,
                Some(DType::I32) => IdKind::I32,
                Some(DType::I64) => IdKind::I64,
                Some(DType::F32) => IdKind::F32,
                Some(other) => {
                    bail!("rope: position ids must be i32, u32, i64 or f32, got {other:?}")
                }
            },
            id_offset: tensor.map_or(0, |ids| ids.layout().start_offset()),
            axis_stride: if axes == 1 { 0 } else { strides[0] },
            batch_stride: strides[1],
            token_stride: strides[2],
        })
    }
}
