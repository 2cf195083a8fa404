//! The rules for position ids that the rows name, each with its keys and their defaults.

#[rustfmt::skip]
pub mod decoders;
#[rustfmt::skip]
pub mod diffusion;
pub mod keys;
#[rustfmt::skip]
pub mod towers;

use crate::positions::recipe::LatentRecipe;

/// A row's column for ids.
#[derive(Clone, Copy, Debug)]
pub enum Ids {
    Rule(&'static Rule),
    /// Why the crate does not build them.
    Refused(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// What `Numbering::rule` says.
    pub summary: &'static str,
    pub scheme: Scheme,
    /// The keys that it needs, each with its default.
    pub keys: &'static [(&'static str, u32)],
    /// A key that selects a variant of it, and that may be left out.
    pub switch: Option<&'static str>,
}

#[derive(Clone, Copy, Debug)]
pub enum Scheme {
    Text,
    /// Images and sound count as text does, from this id.
    AllAsText(u32),
    Decoder(Videos),
    Tower(Order),
    Diffusion(LatentRecipe),
    /// Fitted in this height and width, in the units of `patch_size`.
    Fitted(LatentRecipe, [usize; 2]),
    /// Fitted in the sample's size, unless the switch is stated.
    FittedInSample(LatentRecipe),
}

/// Decoders differ only in video. `recipe::Video` explains each way.
#[derive(Clone, Copy, Debug)]
pub enum Videos {
    Counted,
    MergedInTime,
    Clocked,
    Frames,
    /// As `Frames`, but written with the image token between two markers.
    MarkedFrames,
    Diagonal,
    WithSound,
    WithSoundInFractions,
}

/// The order and the ids of a tower's tokens.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// From this id.
    Raster(u32),
    Merged,
    MergedWithTime,
    MergedInWindows,
    WindowsFromOne,
    BlocksAfterClass,
    Pixels,
    PixelsOfOneSize,
    SquareBeforeClass,
    Centres,
    Padded,
}

const fn rule(summary: &'static str, scheme: Scheme, keys: &'static [(&'static str, u32)]) -> Rule {
    Rule {
        summary,
        scheme,
        keys,
        switch: None,
    }
}

impl Rule {
    /// Whether it turns images and video away.
    pub fn is_for_text_alone(&self) -> bool {
        matches!(self.scheme, Scheme::Text)
    }
}
