//! Turns what a file states of its attention into the same for its indexer.

use serde_json::json;

use crate::config::keys::{HEAD_DIM, PAIRING, ROTARY_DIM, ROTARY_SLICE};
use crate::config::stated::{Candidate, Rank, Stated};
use crate::convention::Width;
use crate::error::{Result, bail};

/// The indexer has the attention's angles, on as many channels of a head of its own. It has its own
/// softmax scale too, which no scaling changes.
pub fn select(stated: &mut Stated) -> Result<()> {
    let Some(indexer) = stated.indexer.take() else {
        bail!(NoRotation: "this model has no indexer whose rotation the crate knows")
    };
    for class in &mut stated.classes {
        let candidates = &mut class.candidates;
        candidates.retain(|candidate| !matches!(candidate.key, PAIRING | ROTARY_SLICE));
        for head in candidates
            .iter_mut()
            .filter(|candidate| candidate.key == HEAD_DIM)
        {
            head.key = ROTARY_DIM;
        }
        candidates.extend([
            Candidate::new(HEAD_DIM, indexer.head_dim.clone(), Rank::TopLevel),
            Candidate::new(PAIRING, indexer.pairing.clone(), Rank::TopLevel),
            Candidate::default(ROTARY_SLICE, json!(indexer.slice)),
        ]);
        class.rules.width = Width::Channels;
        class.rules.scales_softmax = false;
        class.rules.attention_factor_scales_softmax = false;
    }
    stated.growing_scale = None;
    // The attention's own config has answered for these.
    stated.unread.clear();
    Ok(())
}
