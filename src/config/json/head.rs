//! Works out the size of a head, and how many of its channels are rotated.

use serde_json::json;

use super::candidates::Candidates;
use super::tower_config::TowerConfig;
use crate::config::field::Field;
use crate::config::keys::{AXES_DIMS, HEAD_DIM, Key, PAIRING, PARTIAL, ROTARY_DIM};
use crate::config::rope_types::axes_dims;
use crate::config::stated::{Candidate, Rank, StatedIndexer};
use crate::error::{Result, bail};
use crate::models::{Blocks, Channels, Head, OwnHead};
use crate::pairing::interleaved_if;
use crate::setting::Origin;

const HIDDEN: Key = "hidden_size";
const EMBED: Key = "embed_dim";
const HEADS: Key = "num_attention_heads";
const LATENT: Key = "qk_rope_head_dim";

/// Adds the last dimension of q and k.
pub fn add_head(candidates: &mut Candidates) -> Result<()> {
    for key in [HEAD_DIM, LATENT, HIDDEN, EMBED, HEADS] {
        candidates.add_top_level(key, key, Rank::TopLevel);
    }
    if candidates.config.overrides.head_dim.is_some() {
        return Ok(());
    }
    if let Some(field) = head_of_layer_type(candidates)? {
        replace_head(candidates, field, &[]);
        return Ok(());
    }
    let is_null = candidates.config.section.is_null(HEAD_DIM);
    match candidates.family.head {
        Head::Latent(default) => {
            let field = candidates.best_or(LATENT, default);
            replace_head(candidates, field, &[LATENT]);
        }
        Head::Stated => {}
        Head::OfBlocks => {
            add_blocks(candidates);
            if let Some(blocks) = candidates.best(AXES_DIMS) {
                let sum: usize = axes_dims(&blocks)?.iter().sum();
                let field = Field::new(Origin::Derived, "the sum of axes_dims", sum);
                replace_head(candidates, field, &[]);
            }
        }
        Head::Fixed(default) => candidates.add_default(HEAD_DIM, Some(default)),
        Head::FixedUnlessNull(default) if !is_null => {
            candidates.add_default(HEAD_DIM, Some(default))
        }
        Head::Split | Head::FixedUnlessNull(_) | Head::Doubled | Head::EmbedDim
            if candidates.best(HEAD_DIM).is_some() => {}
        // With nothing to work it out from, a stated size beats none.
        _ if candidates.best(HEAD_DIM).is_some() && lacks_sizes(candidates) => {}
        head => {
            let (derived, basis) = derive(candidates, head)?;
            for stated in candidates
                .list
                .iter()
                .filter(|candidate| candidate.key == HEAD_DIM)
            {
                let reason = format_args!("this model's heads have {} channels", derived.path);
                let usage = &candidates.config.usage;
                usage.confirm(&stated.field, &derived.value, reason);
            }
            replace_head(candidates, derived, basis);
        }
    }
    Ok(())
}

/// The model's width and number of heads, if defaults may stand in for them.
fn default_sizes(candidates: &Candidates) -> Option<(usize, usize)> {
    candidates
        .family
        .sizes
        .filter(|_| candidates.config.lends_sizes)
}

fn lacks_sizes(candidates: &Candidates) -> bool {
    let is_missing = |key| candidates.best(key).is_none();
    default_sizes(candidates).is_none() && (is_missing(HIDDEN) || is_missing(HEADS))
}

/// For a model in which `head_dim` is not the size that is rotated.
fn replace_head<'a>(candidates: &mut Candidates<'a, '_>, field: Field<'a>, basis: &'static [Key]) {
    candidates
        .list
        .retain(|candidate| candidate.key != HEAD_DIM);
    let candidate = Candidate::new(HEAD_DIM, field, Rank::TopLevel);
    candidates.list.push(candidate.based_on(basis));
}

/// The older way to size the heads of one layer type, which `per_layer_config` replaces.
fn head_of_layer_type<'a>(candidates: &Candidates<'a, '_>) -> Result<Option<Field<'a>>> {
    let config = candidates.config;
    let own_head = candidates.layer_type.and_then(|known| known.own_head);
    let own_head = own_head.filter(|_| !config.section.has("per_layer_config"));
    Ok(match own_head {
        None => None,
        Some(OwnHead::Global) => {
            let default = Field::new(Origin::Default, "global_head_dim", 512);
            Some(config.read("global_head_dim").unwrap_or(default))
        }
        Some(OwnHead::Sliding) => config.read("swa_head_dim"),
        Some(OwnHead::SlidingLatent) => {
            let whole = config.count_or("swa_head_dim", 256)?;
            let rest = whole.saturating_sub(config.count_or("swa_qk_nope_head_dim", 192)?);
            let derived = Field::new(Origin::Derived, "swa_head_dim - swa_qk_nope_head_dim", rest);
            Some(config.read("swa_qk_rope_head_dim").unwrap_or(derived))
        }
    })
}

/// The size of a head from that of the model, and the keys that go into it.
fn derive(candidates: &mut Candidates, head: Head) -> Result<(Field<'static>, &'static [Key])> {
    let basis: &[Key] = match head {
        Head::Unsplit => &[HIDDEN],
        Head::EmbedDim => &[EMBED, HEADS],
        _ => &[HIDDEN, HEADS],
    };
    let hidden = size(candidates, basis[0])?;
    if head == Head::Unsplit {
        return Ok((Field::new(Origin::Derived, HIDDEN, hidden), basis));
    }
    let heads = size(candidates, HEADS)?;
    let (formula, value) = match head {
        Head::Doubled => ("2 * hidden_size / num_attention_heads", 2 * hidden / heads),
        Head::EmbedDim => ("embed_dim / num_attention_heads", hidden / heads),
        Head::Downsampled => {
            let config = candidates.config;
            let rate = config.count_or("memory_attention_downsample_rate", 1)?;
            let formula = "hidden_size / downsample rate / num_attention_heads";
            (formula, hidden / rate / heads)
        }
        _ => ("hidden_size / num_attention_heads", hidden / heads),
    };
    Ok((Field::new(Origin::Derived, formula, value), basis))
}

fn size(candidates: &mut Candidates, key: Key) -> Result<usize> {
    let default =
        default_sizes(candidates).map(|(width, heads)| if key == HEADS { heads } else { width });
    candidates.add_default(key, default);
    let Some(field) = candidates.best(key) else {
        let name = candidates.family.own_keys(key).next();
        let name = name
            .filter(|_| candidates.family.has_own_code)
            .unwrap_or(key);
        let path = candidates.config.section.path_of(name);
        bail!(
            "{path} is missing: state it, or head_dim, in the file or with ConfigReader::head_dim"
        )
    };
    field.count()
}

/// Adds the channels of each position axis, in a model whose axes differ in width.
pub fn add_blocks(candidates: &mut Candidates) {
    let overridden = candidates.config.overrides.head_dim;
    let stated = candidates
        .best(HEAD_DIM)
        .and_then(|field| field.count().ok());
    match (candidates.family.blocks, overridden.or(stated)) {
        (Some(Blocks::Listed(channels)), _) => candidates.add_default(AXES_DIMS, Some(channels)),
        (Some(Blocks::OfHead(split)), Some(head)) => {
            candidates.add_default(AXES_DIMS, Some(split(head)))
        }
        _ => {}
    }
}

/// Adds the number of rotated channels, in a model that counts them.
pub fn add_width(candidates: &mut Candidates) -> Result<()> {
    match candidates.family.channels {
        Channels::Uncounted => {}
        Channels::Counted(default) => {
            candidates.add_top_level(ROTARY_DIM, ROTARY_DIM, Rank::TopLevel);
            // transformers turns the count into a fraction only where there is no such key.
            let family = candidates.family;
            if family.partial.is_some()
                && !family.has_own_code
                && candidates.config.section.is_null(PARTIAL)
            {
                let counts = candidates
                    .list
                    .iter_mut()
                    .filter(|candidate| candidate.key == ROTARY_DIM);
                counts.for_each(|candidate| candidate.ignored_upstream = true);
            }
            // In GPT-J, a null stands for the whole head.
            let is_null = candidates.config.section.is_null(ROTARY_DIM);
            candidates.add_default(ROTARY_DIM, default.filter(|_| !is_null));
        }
        Channels::FromProjection => {
            let projection = candidates.config.count_or("projection_dim", 768)?;
            let heads = size(candidates, HEADS)?;
            let formula = "max(projection_dim / (2 * num_attention_heads), 32)";
            let field = Field::new(Origin::Derived, formula, (projection / 2 / heads).max(32));
            let candidate = Candidate::new(ROTARY_DIM, field, Rank::TopLevel);
            candidates.list.push(candidate.based_on(&[HEADS]));
        }
    }
    // Upstream, such a model has the fraction that its count comes to, and no other.
    let number = |key| candidates.best(key)?.value.as_f64();
    if candidates.family.overlooks(PARTIAL)
        && candidates.config.section.has(PARTIAL)
        && let (Some(channels), Some(head)) = (number(ROTARY_DIM), number(HEAD_DIM))
    {
        candidates.add_default(PARTIAL, Some(channels / head));
    }
    Ok(())
}

/// The head and the pairing of the model's indexer, if it has one.
pub fn indexer<'a>(config: &TowerConfig<'a>) -> Result<Option<StatedIndexer<'a>>> {
    const HEAD: &str = "index_head_dim";
    let Some((pairing, slice)) = config.family.indexer else {
        return Ok(None);
    };
    let pairing = match config.read("indexer_rope_interleave") {
        Some(switch) => Field::new(
            Origin::File,
            &switch.path,
            json!(interleaved_if(switch.boolean()?)),
        ),
        None => Field::new(Origin::Default, PAIRING, json!(pairing)),
    };
    let head_dim = config
        .read(HEAD)
        .unwrap_or(Field::new(Origin::Default, HEAD, 128));
    Ok(Some(StatedIndexer {
        head_dim,
        pairing,
        slice,
    }))
}
