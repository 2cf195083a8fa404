//! The rules for position ids that the rows name, each with its keys and their defaults.

#[rustfmt::skip]
pub mod decoders;
#[rustfmt::skip]
pub mod diffusion;
pub mod keys;
pub mod recipe;
#[rustfmt::skip]
pub mod towers;

use recipe::Recipe;

/// A row's column for ids.
#[derive(Clone, Copy, Debug)]
pub enum Ids {
    Rule(&'static Rule),
    /// Why the crate does not build them.
    Refused(&'static str),
}

/// Pairs of a key and its default.
type Defaults = &'static [(&'static str, u32)];

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// What `Numbering::rule` says.
    pub summary: &'static str,
    pub recipe: Recipe,
    /// The keys that fill in the recipe's numbers.
    pub keys: Defaults,
    /// A key that selects a variant of the recipe, and that may be left out.
    pub switch: Option<&'static str>,
}

const fn rule(summary: &'static str, recipe: Recipe, keys: Defaults) -> Rule {
    Rule {
        summary,
        recipe,
        keys,
        switch: None,
    }
}

impl Rule {
    /// Whether it refuses images and video.
    #[cfg(test)]
    pub fn is_for_text_alone(&self) -> bool {
        matches!(self.recipe, Recipe::Prompt(prompt) if matches!(prompt.vision, recipe::Vision::None))
    }

    /// Whether this is one of the keys that it reads.
    pub fn reads(&self, key: &str) -> bool {
        self.names().any(|name| name == key)
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.keys.iter().map(|&(key, _)| key).chain(self.switch)
    }
}
