//! The cos/sin cache, and the frequencies of lengths that it is not right for.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use parking_lot::Mutex;

use super::lengths::Span;
use crate::Frequencies;
use crate::frequencies::Spec;
use crate::ops::{self, Angles, Channels, PositionIds};

/// What the clones of an embedding have in common.
#[derive(Debug)]
pub(super) struct Shared {
    pub channels: Channels,
    pub sign: f64,
    pub frequencies: Frequencies,
    pub angles: Arc<Angles>,
    /// `[2, 1, rows, pairs]`. No view of it leaves the crate, so nothing can write into it.
    pub cache: Tensor,
    pub by_length: Option<ByLength>,
    /// The last single position that was asked for in f64, since the next layer asks for the same.
    f64_row: Mutex<Option<(usize, Tensor)>>,
}

/// Angles, and the attention factor that a rotation by them still has to apply.
pub(super) type ScaledAngles = (Arc<Angles>, f64);

/// What frequencies that depend on length need past the lengths that the cache is right for.
#[derive(Debug)]
pub(super) struct ByLength {
    pub spec: Spec,
    /// In bytes, for the cache of a pinned length.
    pub budget: usize,
    /// A pinned embedding keeps all this only to be pinned again, and to name its frequencies.
    pub pinned: Option<usize>,
    /// The regimes of the last call that needed any, since the next one usually has the same
    /// requests. It saves time and changes no result.
    memo: Mutex<HashMap<usize, ScaledAngles>>,
}

impl Shared {
    pub fn new(
        channels: Channels,
        sign: f64,
        frequencies: Frequencies,
        wanted_rows: usize,
        device: &Device,
    ) -> Result<Self> {
        // Axial ids are never a range, so they have no use for a cache.
        let tokens = match frequencies.accepts_one_axis() {
            true => wanted_rows.max(1),
            false => 1,
        };
        let angles = angles(&frequencies);
        let cache = ops::table(
            &angles,
            &PositionIds::Range { start: 0, tokens },
            DType::F32,
            device,
        )?;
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
            cache,
            by_length: None,
            f64_row: Mutex::default(),
        })
    }

    /// Present when the frequencies still follow the sequence length.
    pub fn unpinned(&self) -> Option<&ByLength> {
        (self.by_length.as_ref()).filter(|by_length| by_length.pinned.is_none())
    }

    /// The table of these positions in f64.
    pub fn f64_rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let (start, tokens, device) = (rows.start as i64, rows.len(), self.cache.device());
        let make = || {
            ops::table(
                &self.angles,
                &PositionIds::Range { start, tokens },
                DType::F64,
                device,
            )
        };
        // On a GPU, another thread's stream or a captured graph could not rely on a kept row.
        if tokens != 1 || !device.is_cpu() {
            return make();
        }
        match &mut *self.f64_row.lock() {
            Some((position, row)) if *position == rows.start => Ok(row.clone()),
            kept => Ok(kept.insert((rows.start, make()?)).1.clone()),
        }
    }

    pub fn cached_rows(&self) -> usize {
        self.cache.dims()[2]
    }
}

impl ByLength {
    pub fn new(spec: &Spec, budget: usize, pinned: Option<usize>) -> Self {
        Self {
            spec: spec.clone(),
            budget,
            pinned,
            memo: Mutex::default(),
        }
    }

    /// The angles of these requests' tokens, unless all have the cache's.
    pub fn beyond_cache(&self, mut requests: Vec<Span>) -> Option<ScaledAngles> {
        let regime = |request: &Span| self.spec.regime(request.1);
        requests.retain(|&(tokens, _)| tokens > 0);
        requests.dedup_by(|next, kept| {
            let is_alike = regime(next) == regime(kept);
            kept.0 += if is_alike { next.0 } else { 0 };
            is_alike
        });
        if requests.iter().all(|request| regime(request) == 0) {
            return None;
        }
        let mut memo = self.memo.lock();
        let mut last = std::mem::take(&mut *memo);
        for request in &requests {
            memo.entry(regime(request)).or_insert_with_key(|regime| {
                last.remove(regime).unwrap_or_else(|| {
                    let frequencies = self.spec.frequencies(request.1);
                    (angles(&frequencies), frequencies.attention_factor())
                })
            });
        }
        let of = |request: &Span| &memo[&regime(request)];
        let (first, factor) = of(&requests[0]);
        if requests.len() == 1 {
            return Some((first.clone(), *factor));
        }
        // The op applies one factor to all tokens, so factors that differ go into the table.
        let is_shared = requests.iter().all(|request| of(request).1 == *factor);
        let applied = if is_shared { *factor } else { 1.0 };
        let parts = requests.iter().map(|request| {
            let (angles, factor) = of(request);
            (request.0, &**angles, factor / applied)
        });
        Some((Arc::new(first.mixed(parts)), applied))
    }
}

pub(super) fn rows_within(bytes: usize, pairs: usize) -> usize {
    bytes / (2 * size_of::<f32>()) / pairs
}

fn angles(frequencies: &Frequencies) -> Arc<Angles> {
    Arc::new(Angles::new(frequencies.inv_freq(), frequencies.axes()))
}
