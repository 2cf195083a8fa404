//! What each token of a prompt is.

use candle_core::{Result, Tensor, bail};

use crate::positions::host::Matrix;
use crate::positions::recipe::Sound;

/// The first three have the values of transformers' `mm_token_type_ids`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Text,
    Image,
    Video,
    Audio,
    AudioStart,
    Padding,
}

impl Kind {
    pub fn of_mask(kept: &u32) -> Self {
        match kept {
            0 => Self::Padding,
            _ => Self::Text,
        }
    }

    /// Sound counts up as text does, unless it is inside a video.
    pub fn counts_as_text(self) -> bool {
        !matches!(self, Self::Image | Self::Video)
    }
}

/// Labels `tokens`, which errors call `name`, as padding or as text.
pub fn of_mask(mask: Option<&Tensor>, tokens: &Matrix, name: &str) -> Result<Vec<Kind>> {
    let Some(mask) = mask else {
        return Ok(vec![Kind::Text; tokens.values.len()]);
    };
    let shape = [tokens.rows, tokens.columns];
    if mask.dims() != shape {
        let got = mask.dims();
        bail!("attention_mask must have the shape of {name}, {shape:?}, got {got:?}")
    }
    let mask = Matrix::per_token(mask, "attention_mask", 1)?;
    Ok(mask.values.iter().map(Kind::of_mask).collect())
}

pub fn mark_sound(sound: Sound, ids: &[u32], kinds: &mut [Kind]) {
    for (&id, kind) in ids.iter().zip(kinds) {
        match *kind {
            Kind::Text if id == sound.audio_token => *kind = Kind::Audio,
            Kind::Text if id == sound.audio_start_token => *kind = Kind::AudioStart,
            _ => {}
        }
    }
}

pub fn count(kinds: &[Kind], wanted: Kind) -> usize {
    // A count that fits in a byte lets the compiler compare a whole vector of tokens at once.
    let in_chunk = |chunk: &[Kind]| chunk.iter().map(|&k| u8::from(k == wanted)).sum::<u8>();
    kinds.chunks(128).map(in_chunk).map(usize::from).sum()
}
