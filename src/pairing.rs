//! Which two channels of a head rotate together.

/// Which two channels of a head rotate together.
///
/// The diagrams show eight rotated channels; equal letters form a pair.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pairing {
    /// `a b c d a b c d`, as in GPT-NeoX and Llama.
    #[default]
    HalfSplit,
    /// `a a b b c c d d`, as in GPT-J and Meta's complex form.
    Interleaved,
    /// `a b a b c d c d`: one block for each position axis, each split in halves, as in
    /// Gemma 4's vision tower.
    HalfSplitPerAxis,
}

/// The pairing that a file's switch stands for.
pub(crate) fn interleaved_if(is_interleaved: bool) -> Pairing {
    match is_interleaved {
        true => Pairing::Interleaved,
        false => Pairing::HalfSplit,
    }
}
