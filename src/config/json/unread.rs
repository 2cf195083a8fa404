//! Finds the keys that look as if they bear on the rotation.

use super::parameter_object::unread_parameters;
use super::section::Section;
pub use super::section::is_about_rope;
use super::tower::Located;
use super::tower_config::TowerConfig;
use crate::config::stated::Unread;

pub fn collect<'a>(config: &TowerConfig<'a>, located: &Located<'a>) -> Vec<Unread<'a>> {
    let mut all = in_tower(&config.section);
    if let Some(layers) = config.section.child("per_layer_config") {
        let layers = layers.object.keys().filter_map(|key| layers.child(key));
        all.extend(layers.flat_map(|layer| in_tower(&layer)));
    }
    for (key, field) in located.enclosing.iter().flat_map(Section::fields) {
        if is_about_rope(key) && config.section.object.get(key) != Some(&field.value) {
            let reason = "it is outside the text tower's own config";
            all.push(Unread { field, reason });
        }
    }
    all
}

fn in_tower<'a>(tower: &Section<'a>) -> Vec<Unread<'a>> {
    let mut all = Vec::new();
    for (key, field) in tower.fields() {
        let reason = "this model does not read it";
        match tower.child(key) {
            Some(inner) if matches!(key, "rope_parameters" | "rope_scaling") => {
                all.extend(unread_parameters(&inner))
            }
            _ if is_about_rope(key) => all.push(Unread { field, reason }),
            _ => {}
        }
    }
    all
}
