//! Writes the manual's tables of diffusion models from the rows. A failure prints the table to paste.

use super::{DIFFUSION, REFUSED};
use crate::Pairing;
use crate::models::Family;
use crate::models::numbering::Ids;

const PAGE: &str = include_str!("../../../docs/multimodal.md");

fn classes(names: &str) -> String {
    let quoted = names.split_whitespace().map(|name| format!("`{name}`"));
    quoted.collect::<Vec<_>>().join(", ")
}

#[track_caller]
fn assert_in_page(head: &str, rows: impl Iterator<Item = String>) {
    let table = format!("{head}\n{}\n", rows.collect::<String>());
    let page = PAGE.replace('\r', "");
    assert!(page.contains(&table), "the page lacks this table:\n{table}");
}

#[test]
fn the_models_are_those_of_the_code() {
    let line = |row: &Family| {
        let pairs = match row.pairing {
            Pairing::Interleaved => "interleaved",
            _ => "half-split",
        };
        let ids = match row.ids {
            None => "one axis, which counts from 0".to_owned(),
            Some(Ids::Rule(rule)) => rule.summary.to_owned(),
            Some(Ids::Refused(reason)) => format!("**not built:** {reason}"),
        };
        let (classes, base) = (classes(row.names), row.theta.unwrap());
        format!("| {classes} | {pairs} | {base} | {ids} |\n")
    };
    let head = "| Class | Pairs | Default base | Position ids |\n|---|---|--:|---|";
    assert_in_page(head, DIFFUSION.iter().map(line));
}

#[test]
fn the_refused_classes_are_those_of_the_code() {
    let line = |(names, reason): &(&str, &str)| format!("| {} | {reason} |\n", classes(names));
    assert_in_page("| Class | Reason |\n|---|---|", REFUSED.iter().map(line));
}
