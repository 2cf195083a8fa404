//! What a front end knows of a model's ids: its rule, and where the keys of that rule may be.

use crate::config::section::Section;
use crate::config::value::Object;
use crate::models::numbering::Ids;

/// The default is for a file that has no such keys.
#[derive(Default)]
pub struct Places<'a> {
    /// The model whose row has the rule.
    pub model: Option<&'static str>,
    pub ids: Option<Ids>,
    /// Whether the row is of a vision tower or of a diffusion transformer.
    pub is_vision: bool,
    /// Whether the tower is a part of a larger model.
    pub is_composite: bool,
    /// Whether the rule's defaults are this model's own.
    pub has_defaults: bool,
    /// What the enclosing model gives its tower in place of those defaults.
    pub inherited: Object,
    /// Where the model looks for its keys.
    pub home: Option<Section<'a>>,
    /// Where it looks for those that describe its vision tower.
    pub vision: Option<Section<'a>>,
    /// Every part of the file that might state them.
    pub all: Vec<Section<'a>>,
}
