//! Tests the conditions of a row on a config.

use serde_json::Value;

use crate::config::field::Field;
use crate::config::section::Section;
use crate::error::Result;
use crate::models::When;
use crate::setting::Origin;

/// What a condition is tested on.
pub struct Subject<'a, 's> {
    pub section: &'s Section<'a>,
    pub enclosing: &'s [Section<'a>],
    /// The switches that have been looked at, which have had their effect whichever way they are.
    pub switches: Vec<Field<'a>>,
}

impl When {
    /// As [`decide`](Self::decide), for a config whose row is not known yet.
    pub fn holds_in<'a>(self, section: &Section<'a>) -> Result<Option<Field<'a>>> {
        self.decide(&mut Subject {
            section,
            enclosing: &[],
            switches: Vec::new(),
        })
    }

    /// If the condition holds, the value that it turns on. That of `All` is its first one's.
    pub fn decide<'a>(self, subject: &mut Subject<'a, '_>) -> Result<Option<Field<'a>>> {
        let section = subject.section;
        let unstated = |key| Field::new(Origin::Default, section.path_of(key), Value::Null);
        Ok(match self {
            Self::Always => Some(unstated("model_type")),
            Self::Has(key) => section.at(key),
            Self::Lacks(key) => section.at(key).is_none().then(|| unstated(key)),
            Self::On(key) | Self::Off(key) => {
                let Some(switch) = section.at(key) else {
                    return Ok(None);
                };
                subject.switches.push(switch.clone());
                (switch.boolean()? == matches!(self, Self::On(_))).then_some(switch)
            }
            Self::Is(key, value) => section.at(key).filter(|field| reads(field, value)),
            Self::IsNot(key, value) => section.at(key).filter(|field| !reads(field, value)),
            Self::Differ(key, other) => {
                let differs = |field: &Field| {
                    section
                        .at(other)
                        .is_some_and(|other| !field.holds(&other.value))
                };
                section.at(key).filter(differs)
            }
            Self::Holds(key, item) => section.at(key).filter(|field| {
                (field.value.as_array()).is_some_and(|items| items.iter().any(|own| own == item))
            }),
            Self::Exceeds(sides) => {
                let [larger, smaller] = sides.map(|(key, default)| {
                    section.at(key).map_or(Ok(default), |field| field.count())
                });
                (larger? > smaller?).then(|| unstated("model_type"))
            }
            Self::Architecture(part) => {
                let mut sections = subject.enclosing.iter().chain([section]);
                let has_part = |name: &str| name.to_ascii_lowercase().contains(part);
                let found = sections.find(|section| section.architectures().any(has_part));
                found.and_then(|section| section.get("architectures"))
            }
            Self::Inside(name) => {
                let mut types = subject
                    .enclosing
                    .iter()
                    .filter_map(|outer| outer.get("model_type"));
                types.find(|field| *field.value == name)
            }
            Self::Not(condition) => condition
                .decide(subject)?
                .is_none()
                .then(|| unstated("model_type")),
            Self::All(conditions) => {
                let mut first = None;
                for condition in conditions {
                    let Some(field) = condition.decide(subject)? else {
                        return Ok(None);
                    };
                    first.get_or_insert(field);
                }
                first
            }
            Self::Any(conditions) => {
                let mut decided = conditions.iter().map(|when| when.decide(subject));
                decided.find_map(Result::transpose).transpose()?
            }
        })
    }
}

fn reads(field: &Field, value: &str) -> bool {
    match value.parse::<f64>() {
        Ok(number) => field.holds(&number.into()),
        Err(_) => *field.value == value,
    }
}
