//! What each token of a prompt is.

use candle_core::{Result, Tensor, bail};

use crate::models::numbering::recipe::SpecialTokens;
use crate::positions::host;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Text,
    Image,
    Video,
    /// These two last only until [`resolve_video_markers`].
    VideoStart,
    VideoEnd,
    Audio,
    AudioStart,
    Padding,
}

impl Kind {
    /// Audio counts up as text does, unless it is inside a video.
    pub fn counts_as_text(self) -> bool {
        !matches!(self, Self::Image | Self::Video)
    }
}

/// Labels each token of `input_ids`, whose size is within the limits.
pub fn label(
    input_ids: &Tensor,
    mask: Option<&Tensor>,
    tokens: Option<SpecialTokens>,
) -> Result<Vec<Kind>> {
    let special = tokens.into_iter().flat_map(|tokens| {
        [
            (tokens.image, Kind::Image),
            (tokens.video, Kind::Video),
            (tokens.video_start, Kind::VideoStart),
            (tokens.video_end, Kind::VideoEnd),
            (tokens.audio, Kind::Audio),
            (tokens.audio_start, Kind::AudioStart),
        ]
    });
    let special: Vec<_> = special.filter_map(|(id, kind)| Some((id?, kind))).collect();
    let mut kinds = host::filled(Kind::Text, input_ids.elem_count())?;
    host::read(input_ids, "input_ids", 0..=u32::MAX.into(), |start, ids| {
        for &(id, kind) in &special {
            mark(&mut kinds[start..], ids, id, kind);
        }
    })?;
    if let Some(mask) = mask {
        let (shape, got) = (input_ids.dims(), mask.dims());
        if got != shape {
            bail!("attention_mask must have the shape of input_ids, {shape:?}, got {got:?}")
        }
        host::read(mask, "attention_mask", 0..=1, |start, kept| {
            mark(&mut kinds[start..], kept, 0, Kind::Padding)
        })?;
    }
    Ok(kinds)
}

/// Gives `kind` to the tokens whose value is `wanted`, with no branch, so that it is vectorized.
fn mark(kinds: &mut [Kind], values: &[i64], wanted: u32, kind: Kind) {
    for (label, &value) in kinds.iter_mut().zip(values) {
        *label = if value as u32 == wanted { kind } else { *label };
    }
}

/// In one sample, relabels the image tokens between a video's markers, and the markers as text.
pub fn resolve_video_markers(kinds: &mut [Kind]) {
    let mut image_token_means = Kind::Image;
    for kind in kinds {
        match *kind {
            Kind::Image => *kind = image_token_means,
            Kind::VideoStart => (*kind, image_token_means) = (Kind::Text, Kind::Video),
            Kind::VideoEnd => (*kind, image_token_means) = (Kind::Text, Kind::Image),
            _ => {}
        }
    }
}

pub fn count(kinds: &[Kind], wanted: Kind) -> usize {
    // A count that fits in a byte lets the compiler compare a whole vector of tokens at once.
    let in_chunk = |chunk: &[Kind]| chunk.iter().map(|&k| u8::from(k == wanted)).sum::<u8>();
    kinds.chunks(128).map(in_chunk).map(usize::from).sum()
}
