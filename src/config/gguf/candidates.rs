//! The head, the base and the sections of one class of layers.

use serde_json::{Value, json};

use super::file::Metadata;
use crate::config::field::Field;
use crate::config::keys::{
    HEAD_DIM, Key, MAX_LEN, PAIRING, PARTIAL, ROTARY_DIM, ROTARY_SLICE, THETA,
};
use crate::config::limits::{MAX_HEAD_DIM, MAX_LAYERS};
use crate::config::report::NoteKind;
use crate::config::stated::{Candidate, Rank};
use crate::config::value::number;
use crate::convention::{self, Axes, RotarySlice, Rules};
use crate::error::Result;
use crate::models::gguf::{
    Architecture, Scaling, Sections, Sliding, SlidingBase, SlidingScaling, Width,
};
use crate::setting::Origin;
use crate::{MropeLayout, Pairing};

pub(super) const BASE: &str = "rope.freq_base";
pub(super) const SLIDING_BASE: &str = "rope.freq_base_swa";
const WIDTH: &str = "rope.dimension_count";
const SECTIONS: &str = "rope.dimension_sections";
const DEFAULT_BASE: u32 = 10_000;

/// The base of the global layers in a file that states none.
pub(super) fn default_base(row: &Architecture) -> u32 {
    match row.scaling {
        Scaling::Gemma3 => 1_000_000,
        _ => DEFAULT_BASE,
    }
}

pub(super) struct Candidates<'a, 'k> {
    pub keys: &'k Metadata<'a, 'k>,
    pub row: &'k Architecture,
    /// The rule of sliding layers, if these are.
    pub sliding: Option<Sliding>,
    pub list: Vec<Candidate<'a>>,
    pub rules: Rules,
}

impl<'a, 'k> Candidates<'a, 'k> {
    /// `head_dim` is the head size that was set in code, if one was.
    pub fn new(
        keys: &'k Metadata<'a, 'k>,
        row: &'k Architecture,
        slides: bool,
        head_dim: Option<usize>,
    ) -> Result<Self> {
        let sliding = row.sliding.filter(|_| slides);
        let mut candidates = Self {
            keys,
            row,
            sliding,
            list: Vec::new(),
            rules: Rules {
                takes_flat_overrides: sliding.is_none_or(|s| s.scaling == SlidingScaling::Scaled),
                ..Rules::PLAIN
            },
        };
        let head_dim = match (candidates.add_head(), head_dim) {
            (_, Some(overridden)) => overridden,
            (stated, None) => stated?,
        };
        let width = candidates.add_width(head_dim)?;
        candidates.add_base(head_dim)?;
        candidates.add_sections(width / 2)?;
        candidates.add_stated(MAX_LEN, keys.nonzero("context_length"));
        Ok(candidates)
    }

    pub fn add_stated(&mut self, key: Key, field: Option<Field<'a>>) {
        let candidate = field.map(|field| Candidate::new(key, field, Rank::Parameters));
        self.list.extend(candidate);
    }

    /// Adds a stated value in the terms of `Stated`.
    pub fn add_translated(&mut self, key: Key, field: &Field, value: impl Into<Value>) {
        self.add_stated(key, Some(Field::new(field.origin, &field.path, value)));
    }

    pub fn add_derived(&mut self, key: Key, formula: String, value: impl Into<Value>) {
        self.add_stated(key, Some(Field::new(Origin::Derived, formula, value)));
    }

    /// Adds a value that belongs to the file's rope type, and goes if an override replaces that.
    pub fn add_preset(&mut self, key: Key, field: Field<'a>) {
        self.list.push(Candidate::new(key, field, Rank::Preset));
    }

    pub fn add_preset_default(&mut self, key: Key, value: impl Into<Value>) {
        self.add_preset(key, Field::new(Origin::Default, key, value));
    }

    fn add_default(&mut self, key: Key, value: impl Into<Value>) {
        self.list.push(Candidate::default(key, value));
    }

    /// A key that has a twin ending in `_swa` for sliding layers.
    fn of_class(&self, key: &str) -> Option<Field<'a>> {
        let twin = self.sliding.and(self.keys.get(&format!("{key}_swa")));
        twin.or(self.keys.get(key))
    }

    fn add_head(&mut self) -> Result<usize> {
        let keys = self.keys;
        let head = if self.row.width == Width::Latent {
            self.rules.width = convention::Width::Whole;
            self.of_class(WIDTH).ok_or_else(|| keys.missing(WIDTH))?
        } else if let Some(stated) = self.of_class("attention.key_length") {
            stated
        } else {
            let (hidden, heads) = (
                keys.require("embedding_length")?,
                keys.require("attention.head_count")?,
            );
            let formula = format!("{} / {}", hidden.path, heads.path);
            Field::new(
                Origin::Derived,
                formula,
                hidden.count()? / head_count(&heads)?,
            )
        };
        let head_dim = head.whole(2, MAX_HEAD_DIM)?;
        self.add_stated(HEAD_DIM, Some(head));
        Ok(head_dim)
    }

    /// Returns the number of rotated channels.
    fn add_width(&mut self, head_dim: usize) -> Result<usize> {
        let stated = self.of_class(WIDTH);
        let width = match &stated {
            Some(stated) => stated.whole(2, MAX_HEAD_DIM)?,
            None => head_dim,
        };
        match self.row.width {
            Width::Latent => return Ok(head_dim),
            Width::WholeHead => {
                let reason = "this architecture rotates the whole head";
                stated.inspect(|stated| self.keys.usage.confirm(stated, &head_dim.into(), reason));
                return Ok(head_dim);
            }
            Width::HalvedInGlobalLayers if self.sliding.is_none() => {
                let whole = self
                    .keys
                    .take(WIDTH)
                    .map_or(HEAD_DIM.to_owned(), |field| field.path);
                self.add_derived(ROTARY_DIM, format!("{whole} / 2"), width / 2);
                return Ok(width / 2);
            }
            Width::Trailing => self.add_default(ROTARY_SLICE, json!(RotarySlice::Trailing)),
            Width::LeadingOrFraction => {
                match (self.of_class("rope.partial_rotary_factor"), &stated) {
                    (Some(fraction), None) => {
                        let width = (head_dim as f64 * fraction.positive()?) as usize;
                        self.add_stated(PARTIAL, Some(fraction));
                        return Ok(width.min(head_dim));
                    }
                    (Some(fraction), Some(stated)) => {
                        let reason = format_args!("{} takes precedence", stated.path);
                        self.keys.usage.confirm(
                            &fraction,
                            &number(width as f64 / head_dim as f64),
                            reason,
                        );
                    }
                    (None, _) => {}
                }
            }
            Width::Leading | Width::HalvedInGlobalLayers => {}
        }
        match stated {
            Some(stated) if width % 2 == 1 => return Err(stated.must_be("even")),
            // The whole head is then rotated even if its size is overridden.
            Some(stated) if self.is_stated_head(width) => self.keys.usage.mark_used(&stated),
            stated => self.add_stated(ROTARY_DIM, stated),
        }
        Ok(width)
    }

    fn is_stated_head(&self, width: usize) -> bool {
        let is_it = |candidate: &Candidate| {
            candidate.key == HEAD_DIM && candidate.field.holds(&width.into())
        };
        self.list.iter().any(is_it)
    }

    /// ChatGLM2-6B-32K divides positions by 16, which the converter writes as 16 times the base.
    pub fn base_that_is_a_factor(&self) -> Option<Field<'a>> {
        let holding = |key, value: u32| self.keys.get(key).filter(|f| f.holds(&value.into()));
        let base = holding("block_count", 28).and(holding(BASE, 16 * DEFAULT_BASE));
        base.filter(|_| self.row.scaling == Scaling::ChatGlm)
    }

    fn add_base(&mut self, head_dim: usize) -> Result<()> {
        let keys = self.keys;
        let (global, own) = (keys.get(BASE), keys.get(SLIDING_BASE));
        let base = match (self.sliding.map(|sliding| sliding.base), self.row.scaling) {
            (_, Scaling::NorBase) => None,
            _ if self.base_that_is_a_factor().is_some() => None,
            (None, Scaling::Compressed) => Some(keys.require("attention.compress_rope_freq_base")?),
            (None | Some(SlidingBase::Global), _) => global,
            (Some(SlidingBase::OwnOrGlobal), _) => own.or(global),
            (Some(SlidingBase::OwnOrDefault), _) => own,
            (Some(SlidingBase::Own), _) => Some(keys.require(SLIDING_BASE)?),
        };
        let default = self
            .sliding
            .map_or(default_base(self.row), |_| DEFAULT_BASE);
        let base = base.unwrap_or(Field::new(Origin::Default, THETA, default));
        // Repeating the base that the layers have anyway deserves no note.
        for twin in [BASE, SLIDING_BASE]
            .into_iter()
            .filter_map(|key| keys.get(key))
        {
            if twin.holds(&base.value) {
                keys.usage.mark_used(&twin);
            }
        }
        let alpha = keys.nonzero("rope.scaling.alpha");
        match alpha.filter(|_| self.row.scaling == Scaling::Alpha) {
            Some(alpha) => {
                let exponent = head_dim as f64 / (head_dim as f64 - 2.0);
                let theta = number(base.positive()? * alpha.positive()?.powf(exponent));
                let formula = format!("{} * {}^(head_dim / (head_dim - 2))", base.path, alpha.path);
                keys.usage.mark_used(&alpha);
                self.add_derived(THETA, formula, theta);
            }
            None => self.add_stated(THETA, Some(base)),
        }
        Ok(())
    }

    /// Also adds the pairing, which sections change.
    fn add_sections(&mut self, pairs: usize) -> Result<()> {
        let (field, layout) = match (self.row.sections, self.keys.take(SECTIONS)) {
            (Sections::Usually(layout, usual), None) if usual.iter().sum::<usize>() == pairs => {
                (Field::new(Origin::Default, "mrope_section", usual), layout)
            }
            (Sections::Required(_) | Sections::Usually(..), None) => {
                return Err(self.keys.missing(SECTIONS));
            }
            (Sections::Required(layout) | Sections::Usually(layout, _), Some(field)) => {
                (field, layout)
            }
            (Sections::Optional, Some(field)) if counts(&field)? != [0; 4] => {
                (field, MropeLayout::Contiguous)
            }
            (Sections::TimeOnly, Some(field)) if counts(&field)?[1..] != [0; 3] => {
                (field, MropeLayout::Contiguous)
            }
            (sections, field) => {
                let field = field.filter(|_| !matches!(sections, Sections::TimeOnly));
                if let Some(field) = field.filter(|field| counts(field).ok() != Some([0; 4])) {
                    let message = format_args!(
                        "{} has no effect on the rotation: this architecture has one axis",
                        field.path
                    );
                    self.keys
                        .usage
                        .note(NoteKind::NoEffect, &field.path, message);
                }
                self.add_default(PAIRING, json!(self.row.pairing));
                return Ok(());
            }
        };
        let [time, height, width, 0] = counts(&field)? else {
            return Err(
                field.must_be("sections for time, height and width, and 0 for a fourth axis")
            );
        };
        let section = [time, height, width];
        if section == [0; 3] {
            return Err(field.must_be("sections of which one is above 0"));
        }
        self.rules.axes = Axes::Mrope(layout);
        self.add_translated("mrope_section", &field, section);
        self.add_default(PAIRING, json!(Pairing::HalfSplit));
        if layout == MropeLayout::Cyclic {
            self.note_cyclic_departure(&field, section, pairs);
        }
        if let Some(flag) = self.keys.get("rope.mrope_interleaved") {
            let is_cyclic = (layout == MropeLayout::Cyclic).into();
            self.keys
                .usage
                .confirm(&flag, &is_cyclic, "the architecture fixes the layout");
        }
        self.read_section_order()
    }

    /// llama.cpp repeats the sections, and stops a pair that none of them claims.
    fn note_cyclic_departure(&self, field: &Field, section: [usize; 3], pairs: usize) {
        let axis = |pair: usize| (pair / 3 < section[pair % 3]).then_some(pair % 3);
        let period: usize = section.iter().sum();
        let differs = |&pair: &usize| axis(pair % period) != axis(pair).or(Some(0));
        let differing = (0..pairs).filter(differs).count();
        if differing > 0 {
            let message = format_args!(
                "{} leaves {differing} pairs that turn with time, as in the original model, though \
                 llama.cpp does not turn them so",
                field.path
            );
            (self.keys.usage).note(NoteKind::Departure, &field.path, message);
        }
    }

    fn read_section_order(&self) -> Result<()> {
        let Some(order) = self.keys.take("rope.section_order") else {
            return Ok(());
        };
        match order.text()? {
            "tyxz" => {}
            "zyxt" => {
                let message = format_args!(
                    "{} is zyxt: for image tokens, the first axis of the position ids must hold \
                     what llama.cpp keeps in its fourth",
                    order.path
                );
                (self.keys.usage).note(NoteKind::Reminder, &order.path, message);
            }
            _ => return Err(order.must_be("tyxz or zyxt")),
        }
        Ok(())
    }
}

/// The first count above 0, since layers without attention have none.
fn head_count(field: &Field) -> Result<usize> {
    if !field.value.is_array() {
        return field.count();
    }
    let counts = field.list(MAX_LAYERS, |count| count.whole(0, MAX_HEAD_DIM))?;
    let first = counts.into_iter().find(|&count| count > 0);
    first.ok_or_else(|| field.must_be("above 0 in some layer"))
}

/// The four sections, of which a file may leave out the last.
fn counts(field: &Field) -> Result<[usize; 4]> {
    match field.list(4, |count| count.whole(0, MAX_HEAD_DIM))?[..] {
        [time, height, width] => Ok([time, height, width, 0]),
        [time, height, width, fourth] => Ok([time, height, width, fourth]),
        _ => Err(field.must_be("four numbers of pairs")),
    }
}
