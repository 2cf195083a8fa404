//! The ids of a prompt, and of the tokens that come after it.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, WithDType, bail};

use super::spans::{MAX_STEP, count_up};
use crate::models::numbering::recipe::{PromptRecipe, Video, Vision};
use crate::positions::host::{self, MAX_TOKENS, token_count};

/// The form of a decoder's ids.
#[derive(Clone, Copy, Debug)]
pub struct IdForm {
    pub axes: usize,
    /// Whether they are f32, and not i64.
    pub is_fractional: bool,
}

impl IdForm {
    pub fn of(recipe: PromptRecipe) -> Self {
        let is_fractional = matches!(recipe.vision, Vision::Blocks(media)
            if matches!(media.video, Video::WithAudio { is_fractional: true, .. }));
        Self {
            axes: recipe.axes,
            is_fractional,
        }
    }
}

/// Where the ids of one sequence go on. It is all that a request has to keep.
///
/// It numbers generated tokens in [`Numbering::decode_ids`](crate::positions::Numbering::decode_ids),
/// and a later turn in [`Prompt::with_first_ids`](crate::positions::Prompt::with_first_ids).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NextId {
    /// The id of more prompt.
    pub(super) text: f64,
    /// One past the largest id so far. It is larger than `text` only soon after a video with audio.
    pub(super) generated: f64,
}

impl NextId {
    /// A sequence whose next token has this id. Only a model with f32 ids takes a fraction.
    pub const fn new(id: f64) -> Self {
        Self {
            text: id,
            generated: id,
        }
    }

    /// The id of the next generated token, on every axis.
    pub const fn get(self) -> f64 {
        self.generated
    }

    /// Where the sequence goes on once this many generated tokens are in its cache.
    #[must_use]
    pub const fn after(self, tokens: usize) -> Self {
        match tokens {
            0 => self,
            _ => Self::new(self.generated + tokens as f64),
        }
    }

    /// Past its limit, an f32 or the f64 in which we count no longer tells neighbours apart.
    pub(super) fn check(self, form: IdForm, name: &str) -> Result<()> {
        let (numbers, bits) = match form.is_fractional {
            true => ("numbers", 24),
            false => ("whole numbers", 52),
        };
        for id in [self.text, self.generated] {
            let is_in_range = (0. ..=(1u64 << bits) as f64).contains(&id);
            if !is_in_range || !(form.is_fractional || id.fract() == 0.) {
                bail!("{name} must be {numbers} from 0 to 2^{bits} in this model, got {id}")
            }
        }
        Ok(())
    }
}

/// The ids of a [`Prompt`](crate::positions::Prompt), and where each of its samples goes on.
#[derive(Clone, Debug)]
pub struct PromptPositions {
    ids: Tensor,
    next_ids: Vec<NextId>,
    form: IdForm,
}

impl PromptPositions {
    pub(super) fn new(ids: Tensor, next_ids: Vec<NextId>, form: IdForm) -> Self {
        Self {
            ids,
            next_ids,
            form,
        }
    }

    /// The prompt's ids, as `[axes, batch, tokens]`, with 0 for padding. They are i64, or f32 in a
    /// model whose times have fractions.
    pub fn ids(&self) -> &Tensor {
        &self.ids
    }

    /// Where each sample goes on: one for each row, or for each sample of a packed row.
    pub fn next_ids(&self) -> &[NextId] {
        &self.next_ids
    }

    /// The ids of generated tokens, as `[axes, samples, steps]`. Step 0 is the first token after
    /// the prompt.
    pub fn decode_ids(&self, steps: Range<usize>) -> Result<Tensor> {
        decode_ids(self.form, &self.next_ids, steps)
    }
}

pub fn decode_ids(form: IdForm, next_ids: &[NextId], steps: Range<usize>) -> Result<Tensor> {
    if steps.start > steps.end || steps.end > MAX_STEP as usize {
        bail!("steps must run upwards and end by {MAX_STEP}, got {steps:?}")
    }
    let batch = next_ids.len();
    if token_count(&[batch, steps.len()]).is_none() {
        bail!("steps must make at most {MAX_TOKENS} tokens, got {steps:?} for {batch} rows")
    }
    for next in next_ids {
        next.check(form, "next_ids")?;
        (next.after(steps.end)).check(form, "the ids of generated tokens")?;
    }
    match form.is_fractional {
        true => generated::<f32>(form.axes, next_ids, steps),
        false => generated::<i64>(form.axes, next_ids, steps),
    }
}

fn generated<T: WithDType>(axes: usize, rows: &[NextId], steps: Range<usize>) -> Result<Tensor> {
    let mut ids = host::filled(T::zero(), axes * rows.len() * steps.len())?;
    for (ids, next) in ids.chunks_mut(steps.len().max(1)).zip(rows.iter().cycle()) {
        count_up(next.after(steps.start).get(), ids);
    }
    let shape = (axes, rows.len(), steps.len());
    Tensor::from_vec(ids, shape, &Device::Cpu)
}
