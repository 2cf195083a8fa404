//! The front end for GGUF: from a model's files to `Stated`.
//!
//! `header` reads the bytes of a file, and `file` joins the parts of a model. `models::gguf` has
//! the model's row, by which `layers` sorts its layers into sliding and global ones. For each of
//! the two, `candidates`, `scaling` and `yarn` collect the values.

mod candidates;
pub mod file;
mod header;
mod layers;
mod query_scale;
mod scaling;
mod yarn;

use serde_json::json;

use super::field::Field;
use super::keys::{PAIRING, THETA};
use super::limits::MAX_LAYERS;
use super::overrides::Overrides;
use super::report::NoteKind;
use super::request::FrontEnd;
use super::stated::{LayerClass, Layers, Stated, StatedIndexer, Unread, UnrotatedLayer};
use super::usage::Usage;
use super::value::{printable, quote};
use crate::convention::{FULL, RotarySlice, SLIDING, Tower};
use crate::error::{Result, bail};
use crate::models::full_if;
use crate::models::gguf::{self as architectures, Architecture, Scaling};
use crate::setting::Origin;
use candidates::{BASE, Candidates, SLIDING_BASE, default_base};
use file::{GgufFile, Metadata};
use layers::LayerFlags;

impl FrontEnd for GgufFile {
    fn gather<'a>(&'a self, overrides: &'a Overrides) -> Result<Stated<'a>> {
        gather(self, overrides)
    }
}

fn gather<'a>(file: &'a GgufFile, overrides: &'a Overrides) -> Result<Stated<'a>> {
    let (architecture, usage) = (file.architecture()?, Usage::new("llama.cpp"));
    let mut keys = Metadata {
        file,
        prefix: architecture.text()?,
        spellings: &[],
        usage: &usage,
    };
    let (model_type, row) = find_row(&architecture, &keys, overrides)?;
    let has_all = |names: &[&str]| names.iter().all(|name| keys.nonzero(name).is_some());
    let variant = row.variants.iter().find(|(names, _)| has_all(names));
    let row = variant.map_or(row, |(_, variant)| variant);
    keys.spellings = row.spellings;
    if overrides.tower == Some(Tower::Vision) {
        bail!(Unsupported: "a GGUF file states no rotation of a vision tower: read the model's config.json")
    }
    let flags = LayerFlags::read(&keys, row, overrides.layer_types.as_deref())?;
    let parameters = overrides.parameters.section();
    let has_types = flags.slides.contains(&true)
        || overrides.layer_types.is_some()
        || parameters.entry(FULL).is_some();

    let (mut classes, mut unrotated_types) = (Vec::new(), Vec::new());
    for (name, slides) in [(SLIDING, true), (FULL, false)] {
        let mut layers: Vec<_> = (0..flags.slides.len()).collect();
        layers.retain(|&layer| flags.slides[layer] == slides && flags.is_rotated[layer]);
        if let Some(null) = parameters.entry(name).filter(|entry| entry.value.is_null())
            && !layers.is_empty()
        {
            usage.mark_used(&null);
            layers.clear();
        }
        if layers.is_empty() {
            unrotated_types.extend(flags.slides.contains(&slides).then(|| name.to_owned()));
            continue;
        }
        let mut candidates = Candidates::new(&keys, row, slides, overrides.head_dim)?;
        scaling::add(&mut candidates, &parameters)?;
        classes.push(LayerClass {
            layer_type: has_types.then(|| name.to_owned()),
            layers,
            is_spare: false,
            candidates: candidates.list,
            rules: candidates.rules,
        });
    }
    classes.sort_by_key(|class| class.layers[0]);

    let mut is_missed = flags.has_attention.clone();
    for &layer in classes.iter().flat_map(|class| &class.layers) {
        is_missed[layer] = false;
    }
    let unrotated = |layer: usize| UnrotatedLayer {
        index: Some(layer),
        layer_type: has_types.then(|| full_if(!flags.slides[layer]).to_owned()),
    };
    let missed = (0..is_missed.len()).filter(|&layer| is_missed[layer]);
    let count = |key| keys.get(key)?.whole(0, MAX_LAYERS).ok();
    let draft_count = count("nextn_predict_layers").filter(|_| !row.is_all_drafts);
    let layers = Layers {
        count: Some(flags.slides.len()),
        unrotated_types,
        unrotated_attention: missed.map(unrotated).collect(),
        draft_count: draft_count.unwrap_or(0),
        head_count: count("attention.head_count"),
        synonyms: Vec::new(),
    };

    // It tells how the model was trained, and only Granite's rotation depends on it.
    keys.take("rope.scaling.finetuned");
    if keys.get(BASE).is_none() && !parameters.has(THETA) {
        check_default_base(&keys, row)?;
    }
    let growing_scale = query_scale::read(&keys, row, flags.slides.contains(&true))?;
    let indexer = row.indexer.map(|pairing| {
        const HEAD: &str = "attention.indexer.key_length";
        StatedIndexer {
            head_dim: keys
                .get(HEAD)
                .unwrap_or(Field::new(Origin::Default, HEAD, 128)),
            pairing: Field::new(Origin::Default, PAIRING, json!(pairing)),
            slice: RotarySlice::Leading,
        }
    });
    if let Some(reminder) = row.reminder {
        usage.note(NoteKind::Reminder, &architecture.path, reminder);
    }
    let reason = "the architecture, its layers and its scaling type do not use it";
    let unread = file.rope_fields().map(|field| Unread::new(field, reason));
    Ok(Stated {
        model_type,
        layers,
        classes,
        growing_scale,
        indexer,
        unread: unread.collect(),
        usage,
    })
}

fn find_row(
    architecture: &Field,
    keys: &Metadata,
    overrides: &Overrides,
) -> Result<(Option<&'static str>, &'static Architecture)> {
    let name = (overrides.convention.as_deref()).unwrap_or(architecture.text()?);
    if let Some((name, row)) = architectures::find(name) {
        return Ok((Some(name), row));
    }
    if overrides.convention.is_some() {
        let got = printable(name);
        bail!(
            UnknownModel: "the convention for a GGUF file must be a known architecture with RoPE, got \"{got}\""
        )
    }
    if overrides.pairing.is_some() {
        return Ok((None, &Architecture::UNKNOWN));
    }
    let (path, name) = (&architecture.path, quote(&architecture.value));
    let width = keys.get("rope.dimension_count");
    match architectures::why_refused(architecture.text()?) {
        Some(architectures::NO_ROPE) => bail!(NoRotation: "{path} {name} has no RoPE"),
        None if width.is_some_and(|width| width.holds(&0.into())) => {
            bail!(NoRotation: "{path} {name} has no RoPE, as its rope.dimension_count is 0")
        }
        Some(why) => bail!(
            Unsupported: "{path} {name} {why}. If you know that this file has a plain RoPE, state its pairing \
             with ConfigReader::pairing"
        ),
        None => bail!(
            UnknownModel: "{path} {name} is unknown, and a GGUF file does not say which channels pair up. Find \
             its rope type in llama.cpp, where NORM is Pairing::Interleaved and NEOX is \
             Pairing::HalfSplit, and state that with ConfigReader::pairing"
        ),
    }
}

/// The file has no base where llama.cpp looks, so a default is about to stand in for it.
fn check_default_base(keys: &Metadata, row: &Architecture) -> Result<()> {
    let key = format!("{}.{BASE}", printable(keys.prefix));
    let sliding_base = keys.get(SLIDING_BASE).map(|field| field.path);
    // Another tool's spelling, or a key of another architecture.
    let is_stray_base = |field: &Field| {
        let is_base = field.path.ends_with("freq_base") || field.path.ends_with("theta");
        let is_stray = field.path.contains(".rope.") && sliding_base.as_ref() != Some(&field.path);
        is_base && is_stray && !field.holds(&default_base(row).into())
    };
    if let Some(stray) = keys.file.rope_fields().find(is_stray_base) {
        bail!(
            ChoiceNeeded: "{key} is missing, and {} is {}: set rope_theta with ConfigReader::parameters",
            stray.path,
            quote(&stray.value)
        )
    }
    if row.needs_base {
        bail!(
            "{key} is missing, and this model's is not the default: take rope_theta from its \
             config.json, and give it to ConfigReader::parameters"
        )
    }
    if row.scaling == Scaling::Gemma3 {
        let message = format_args!(
            "{key} is missing, so the base is this model's 1e6, though llama.cpp takes 10000"
        );
        keys.usage.note(NoteKind::Departure, &key, message);
    }
    if row.loses_base {
        let message = format_args!(
            "{key} is missing, so the base is 10000. The converter drops this architecture's \
             rope_theta and scaling: compare with the model's config.json"
        );
        keys.usage.note(NoteKind::Reminder, &key, message);
    }
    Ok(())
}
