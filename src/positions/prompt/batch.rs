//! The one pass that numbers a batch.
//!
//! Ids are worked out in f64, which holds whole ones exactly, and are rounded once as they are
//! written.

use std::borrow::Cow;
use std::ops::Range;

use candle_core::{Device, Error, Result, Tensor, WithDType};

use super::kinds::{self, Kind};
use super::next::{IdForm, NextId, PromptPositions};
use super::spans::{Span, Spans, count_up};
use crate::models::numbering::recipe::Video;
use crate::positions::host;

/// Labelled tokens, and the samples that they make up.
pub struct Batch {
    pub kinds: Vec<Kind>,
    /// The rows and columns of `kinds`.
    pub shape: (usize, usize),
    pub samples: Vec<Sample>,
}

/// A stretch of tokens that is numbered by itself: a row, or a part of a packed one.
pub struct Sample {
    pub tokens: Range<usize>,
    pub first: NextId,
}

impl Batch {
    /// `model` is for errors.
    pub fn number(&self, form: IdForm, spans: Spans, model: &str) -> Result<PromptPositions> {
        match form.is_fractional {
            true => self.number_as::<f32>(form, spans, model),
            false => self.number_as::<i64>(form, spans, model),
        }
    }

    fn number_as<T: WithDType>(
        &self,
        form: IdForm,
        mut spans: Spans,
        model: &str,
    ) -> Result<PromptPositions> {
        let (rows, columns) = self.shape;
        let mut ids = host::filled(T::zero(), form.axes * self.kinds.len())?;
        let mut next_ids = host::with_capacity(self.samples.len())?;
        for sample in &self.samples {
            sample.first.check(form, "first_ids")?;
            let padded = &self.kinds[sample.tokens.clone()];
            let length = padded.len() - kinds::count(padded, Kind::Padding);
            let is_kept = |kind: Kind| kind != Kind::Padding;
            let kinds: Cow<[Kind]> = match length == padded.len() {
                true => padded.into(),
                false => {
                    host::collect(length, padded.iter().copied().filter(|&k| is_kept(k)))?.into()
                }
            };
            let axes = ids.chunks_mut(self.kinds.len().max(1));
            let mut cursor = Cursor {
                kinds: &kinds,
                axes: axes.map(|ids| &mut ids[sample.tokens.clone()]).collect(),
                at: 0,
                next: sample.first,
            };
            if let Err(complaint) = cursor.run(&mut spans) {
                let mut kept = sample.tokens.clone().filter(|&i| is_kept(self.kinds[i]));
                let token = kept.nth(cursor.at).unwrap_or_default();
                let (row, column) = (token / columns, token % columns);
                return Err(Error::msg(format!(
                    "the run of placeholders at [{row}, {column}] {complaint} in {model}"
                )));
            }
            cursor.next.check(form, "the ids of a prompt")?;
            next_ids.push(cursor.next);
            if length < padded.len() {
                for ids in cursor.axes {
                    spread(ids, length, padded, is_kept, || T::zero());
                }
            }
        }
        let ids = Tensor::from_vec(ids, (form.axes, rows, columns), &Device::Cpu)?;
        Ok(PromptPositions::new(ids, next_ids, form))
    }
}

/// Moves the first `count` ids to the tokens that are `chosen`, in their order. The other tokens
/// get what `other` returns, the last of them first.
fn spread<T: Copy>(
    ids: &mut [T],
    mut count: usize,
    kinds: &[Kind],
    chosen: impl Fn(Kind) -> bool,
    mut other: impl FnMut() -> T,
) {
    for (token, &kind) in kinds.iter().enumerate().rev() {
        ids[token] = if chosen(kind) {
            count -= 1;
            ids[count]
        } else {
            other()
        };
    }
}

/// What is wrong with the run of placeholders at which a cursor has stopped.
type Complaint = String;

/// One sample without its padding, on the way to being numbered.
struct Cursor<'a, T> {
    kinds: &'a [Kind],
    axes: Vec<&'a mut [T]>,
    /// The first token that has no ids yet.
    at: usize,
    next: NextId,
}

impl<T: WithDType> Cursor<'_, T> {
    fn run(&mut self, spans: &mut Spans) -> std::result::Result<(), Complaint> {
        while let Some(&kind) = self.kinds.get(self.at) {
            if kind.counts_as_text() {
                self.text(self.run_length(Kind::counts_as_text));
                continue;
            }
            let span = spans.next(kind).ok_or("has no grid")?;
            let follows_audio_start = self.kinds[..self.at].ends_with(&[Kind::AudioStart]);
            match spans.video {
                Some(Video::WithAudio {
                    markers_share_id, ..
                }) if kind == Kind::Video && follows_audio_start => {
                    self.video_with_audio(span, markers_share_id)?
                }
                _ => self.block(kind, span)?,
            }
        }
        Ok(())
    }

    fn run_length(&self, belongs: impl Fn(Kind) -> bool) -> usize {
        let rest = &self.kinds[self.at..];
        let end = rest.iter().position(|&kind| !belongs(kind));
        end.unwrap_or(rest.len())
    }

    fn text(&mut self, tokens: usize) {
        let run = self.at..self.at + tokens;
        if let Some((first, others)) = self.axes.split_first_mut() {
            count_up(self.next.text, &mut first[run.clone()]);
            for ids in others {
                ids[run.clone()].copy_from_slice(&first[run.clone()]);
            }
        }
        self.advance(tokens, self.next.text + tokens as f64);
    }

    fn block(&mut self, kind: Kind, span: Span) -> std::result::Result<(), Complaint> {
        let tokens = self.run_length(|other| other == kind);
        if kind == Kind::Video && self.kinds.get(self.at + tokens) == Some(&Kind::Audio) {
            return Err("is mixed with audio, so it must follow audio_start_token_id".into());
        }
        check_length(tokens, span)?;
        for (axis, ids) in self.axes.iter_mut().enumerate() {
            span.write(axis, self.next.text, &mut ids[self.at..]);
        }
        self.advance(tokens, self.next.text + span.reach() + 1.);
        Ok(())
    }

    /// The two markers that open the video have been numbered as text.
    fn video_with_audio(
        &mut self,
        span: Span,
        markers_share_id: bool,
    ) -> std::result::Result<(), Complaint> {
        let tokens = self.run_length(|kind| matches!(kind, Kind::Video | Kind::Audio));
        let (before, rest) = self.kinds.split_at(self.at);
        let (mixed, after) = rest.split_at(tokens);
        let audio_tokens = kinds::count(mixed, Kind::Audio);
        check_length(tokens - audio_tokens, span)?;
        if !before.ends_with(&[Kind::Text, Kind::AudioStart])
            || !after.starts_with(&[Kind::Text; 2])
        {
            return Err("is a video with audio, so it must have two markers at each end".into());
        }

        if markers_share_id {
            self.next.text -= 1.;
            self.repeat_id(self.at - 1);
        }
        let start = self.next.text;
        for (axis, ids) in self.axes.iter_mut().enumerate() {
            let ids = &mut ids[self.at..];
            span.write(axis, start, ids);
            let mut audio = start + audio_tokens as f64;
            let earlier_audio = || {
                audio -= 1.;
                T::from_f64(audio)
            };
            spread(ids, span.len(), mixed, |k| k == Kind::Video, earlier_audio);
        }
        // Text goes on from whichever of the two ends the run, though the other may reach further.
        let (video_end, audio_end) = (start + span.reach() + 1., start + audio_tokens as f64);
        self.advance(0, video_end.max(audio_end));
        let ends_in_audio = mixed.ends_with(&[Kind::Audio]);
        self.advance(tokens, if ends_in_audio { audio_end } else { video_end });

        if markers_share_id {
            self.text(1);
            self.repeat_id(self.at);
            self.at += 1;
        }
        Ok(())
    }

    /// Gives a token the ids of the one before it.
    fn repeat_id(&mut self, token: usize) {
        (self.axes.iter_mut()).for_each(|ids| ids[token] = ids[token - 1]);
    }

    fn advance(&mut self, tokens: usize, next: f64) {
        self.at += tokens;
        self.next = NextId {
            text: next,
            generated: self.next.generated.max(next),
        };
    }
}

fn check_length(tokens: usize, span: Span) -> std::result::Result<(), Complaint> {
    match span.len() {
        needed if needed == tokens => Ok(()),
        needed => Err(format!("has {tokens} tokens, but its grid makes {needed}")),
    }
}
