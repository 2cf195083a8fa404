//! The cos/sin cache, and the frequencies of lengths that it is not right for.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Device, Result, Tensor};

use crate::Frequencies;
use crate::frequencies::Spec;
use crate::ops::{self, Angles, Channels, Ids};

/// What the clones of an embedding have in common.
#[derive(Debug)]
pub(super) struct Shared {
    pub channels: Channels,
    pub sign: f64,
    pub frequencies: Frequencies,
    pub angles: Arc<Angles>,
    /// `[2, 1, rows, pairs]`, of which `cos` and `sin` are views.
    pub cache: Tensor,
    pub cos: Tensor,
    pub sin: Tensor,
    pub by_length: Option<ByLength>,
}

/// What `dynamic` and `longrope` need past the lengths that the cache is right for.
#[derive(Debug)]
pub(super) struct ByLength {
    pub spec: Spec,
    /// In bytes, for the cache of a pinned length.
    pub budget: usize,
    /// A pinned embedding keeps all this only to be pinned again.
    is_pinned: bool,
    /// The last regime with its angles and attention factor, since every layer asks for the same.
    /// It saves time and changes no result.
    memo: Mutex<Option<(usize, Arc<Angles>, f64)>>,
}

impl Shared {
    /// Present when the frequencies still follow the sequence length.
    pub fn unpinned(&self) -> Option<&ByLength> {
        self.by_length
            .as_ref()
            .filter(|by_length| !by_length.is_pinned)
    }

    pub fn new(
        channels: Channels,
        sign: f64,
        frequencies: Frequencies,
        wanted_rows: usize,
        device: &Device,
    ) -> Result<Self> {
        let rows = if frequencies.accepts_one_axis() {
            wanted_rows
        } else {
            0
        };
        let angles = angles(&frequencies);
        let ids = Ids::Range {
            start: 0,
            tokens: rows.max(1),
        };
        let cache = ops::table(&angles, &ids, DType::F32, device)?;
        // On CUDA, other threads may use other streams, and must find the cache finished. Metal has
        // one queue, and synchronizing it would drop the fences of other threads' work.
        if device.is_cuda() {
            device.synchronize()?;
        }
        Ok(Self {
            channels,
            sign,
            frequencies,
            angles,
            cos: cache.get(0)?.get(0)?,
            sin: cache.get(1)?.get(0)?,
            cache,
            by_length: None,
        })
    }
}

impl ByLength {
    pub fn new(spec: &Spec, budget: usize, is_pinned: bool) -> Self {
        Self {
            spec: spec.clone(),
            budget,
            is_pinned,
            memo: Mutex::new(None),
        }
    }

    /// The angles and attention factor at this length, unless they are the cache's.
    pub fn beyond_cache(&self, seq_len: usize) -> Option<(Arc<Angles>, f64)> {
        let regime = self.spec.regime(seq_len);
        if regime == 0 {
            return None;
        }
        let mut memo = self.memo.lock().unwrap_or_else(PoisonError::into_inner);
        memo.take_if(|(remembered, ..)| *remembered != regime);
        let (_, angles, factor) = memo.get_or_insert_with(|| {
            let frequencies = self.spec.frequencies(seq_len);
            (regime, angles(&frequencies), frequencies.attention_factor())
        });
        Some((angles.clone(), *factor))
    }
}

pub(super) fn rows_within(bytes: usize, pairs: usize) -> usize {
    bytes / (2 * size_of::<f32>()) / pairs
}

fn angles(frequencies: &Frequencies) -> Arc<Angles> {
    Arc::new(Angles::new(frequencies.inv_freq(), frequencies.axes()))
}
