//! One row of the table.

use candle_core::{DType, Device, Result};
use candle_rope::Pairing;

use crate::timing::{Call, median_microseconds};
use crate::workload::copies;

pub const HEADER: &str = "\
| call | dtype | pairing | tokens | ours, µs | copy, µs | ours / copy | peer | peer, µs | peer / ours |
|---|---|---|--:|--:|--:|--:|---|--:|--:|";

pub trait Row {
    /// The first four cells, from [`label`].
    fn label(&self) -> String;
    fn measure(&self, device: &Device) -> Result<Times>;
}

pub fn label(call: &str, dtype: DType, pairing: Pairing, tokens: usize) -> String {
    let pairing = match pairing {
        Pairing::HalfSplit => "half",
        _ => "interleaved",
    };
    format!("| {call} | {} | {pairing} | {tokens} |", dtype.as_str())
}

/// In microseconds.
pub struct Times {
    pub ours: f64,
    pub copy: Option<f64>,
    pub peer_name: &'static str,
    pub peer: f64,
}

impl Times {
    /// Times our call against a peer's and against a copy of `bytes`.
    pub fn of(
        ours: Call,
        (peer_name, peer): (&'static str, Call),
        bytes: usize,
        device: &Device,
    ) -> Result<Self> {
        let mut contestants = vec![ours, peer];
        contestants.extend(copies(bytes, device)?);
        let times = median_microseconds(&mut contestants, device)?;
        Ok(Self {
            ours: times[0],
            copy: times[2..].iter().copied().reduce(f64::min),
            peer_name,
            peer: times[1],
        })
    }

    /// The cells after the label.
    pub fn cells(&self) -> String {
        let Self { ours, peer, .. } = self;
        let copy = match self.copy {
            Some(copy) => format!("{copy:.2} | {:.2}", ours / copy),
            None => "- | -".into(),
        };
        let (name, ratio) = (self.peer_name, peer / ours);
        format!("{ours:.2} | {copy} | {name} | {peer:.2} | {ratio:.2} |")
    }
}
