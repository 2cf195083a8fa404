//! What `inspect` finds, as JSON through serde and as text through `Display`.

use std::fmt;
use std::ops::Range;

use anyhow::Result;
use candle_rope::positions::Input;
use candle_rope::{Note, Origin, Pairing, RopeConfig, Setting, Tower};
use serde::Serialize;
use serde_json::Value;

use crate::numbering_flag;

#[derive(Serialize)]
pub struct Report {
    pub seq_len: usize,
    pub towers: Vec<TowerReport>,
    /// Why there is no vision tower beside the text tower.
    pub vision_not_shown: Option<String>,
}

#[derive(Serialize)]
pub struct TowerReport {
    tower: Tower,
    model_type: Option<String>,
    layer_count: Option<usize>,
    pub rotations: Vec<RotationReport>,
    unrotated_layers: Vec<usize>,
    query_scale: Vec<ScaleReport>,
    position_ids: IdsReport,
    notes: Vec<Note>,
}

/// Layers that share a scale on q other than 1.
#[derive(Serialize)]
struct ScaleReport {
    layers: Vec<usize>,
    grows_with_position: bool,
    /// That of the sequence's last token.
    value: f64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum IdsReport {
    Rule {
        input: Input,
        rule: String,
        settings: Vec<Setting>,
    },
    Refused {
        refused: String,
    },
}

#[derive(Serialize)]
pub struct RotationReport {
    layer_type: Option<String>,
    layers: Vec<usize>,
    head_dim: usize,
    rotary_channels: Range<usize>,
    pairing: Pairing,
    attention_factor: f64,
    softmax_scale_factor: f64,
    settings: Vec<Setting>,
    axis_of_pair: Vec<usize>,
    pub inv_freq: Vec<f64>,
    pub unscaled_inv_freq: Vec<f64>,
}

impl TowerReport {
    pub fn new(config: &RopeConfig, seq_len: usize) -> Result<Self> {
        let parts = config.split();
        let rotations = parts.iter().map(|part| RotationReport::new(part, seq_len));
        let (layers, rotated) = (
            0..config.layer_count().unwrap_or(0),
            config.rotated_layers(),
        );
        Ok(Self {
            tower: config.tower(),
            model_type: config.model_type().map(Into::into),
            layer_count: config.layer_count(),
            rotations: rotations.collect::<Result<_>>()?,
            unrotated_layers: layers
                .filter(|layer| rotated.binary_search(layer).is_err())
                .collect(),
            query_scale: ScaleReport::all(config, seq_len)?,
            position_ids: IdsReport::new(config),
            notes: config.notes().to_vec(),
        })
    }

    pub fn title(&self) -> String {
        let tower = if self.tower == Tower::Text {
            "text"
        } else {
            "vision"
        };
        let model_type = self.model_type.as_deref().unwrap_or("no model_type");
        format!("{tower} tower ({model_type})")
    }
}

impl ScaleReport {
    fn all(config: &RopeConfig, seq_len: usize) -> Result<Vec<Self>> {
        let (_, scale) = config.clone().take_query_scale()?;
        let mut reports: Vec<Self> = Vec::new();
        for layer in 0..config.layer_count().unwrap_or(1) {
            let grows_with_position = scale.at(layer, usize::MAX) != scale.at(layer, 0);
            let facts = (grows_with_position, scale.at(layer, seq_len - 1));
            let layers = config.layer_count().map(|_| layer);
            match (reports.iter_mut()).find(|x| (x.grows_with_position, x.value) == facts) {
                Some(report) => report.layers.extend(layers),
                None if facts == (false, 1.0) => {}
                None => reports.push(Self {
                    layers: layers.into_iter().collect(),
                    grows_with_position,
                    value: facts.1,
                }),
            }
        }
        Ok(reports)
    }
}

impl IdsReport {
    fn new(config: &RopeConfig) -> Self {
        match config.numbering() {
            Ok(numbering) => Self::Rule {
                input: numbering.input(),
                rule: numbering.rule().to_owned(),
                settings: numbering.settings().to_vec(),
            },
            Err(why) => {
                let (why, (call, flag)) = (why.to_string(), numbering_flag::HINT);
                let refused = why.lines().next().unwrap_or_default().replace(call, flag);
                Self::Refused { refused }
            }
        }
    }
}

impl RotationReport {
    fn new(part: &RopeConfig, seq_len: usize) -> Result<Self> {
        let frequencies = part.frequencies(seq_len)?;
        Ok(Self {
            layer_type: part.layer_types().first().map(|name| name.to_string()),
            layers: part.rotated_layers(),
            head_dim: part.head_dim()?,
            rotary_channels: part.rotary_channels()?,
            pairing: part.pairing()?,
            attention_factor: frequencies.attention_factor(),
            softmax_scale_factor: part.softmax_scale_factor()?,
            settings: part.settings()?.to_vec(),
            axis_of_pair: frequencies.axes().to_vec(),
            inv_freq: frequencies.inv_freq().to_vec(),
            unscaled_inv_freq: part.unscaled_frequencies()?.inv_freq().to_vec(),
        })
    }

    pub fn setting(&self, key: &str) -> Option<&Value> {
        let mut settings = self.settings.iter();
        settings
            .find(|setting| setting.key() == key)
            .map(Setting::value)
    }

    /// The layer type, safe to print whatever the file calls it.
    pub fn name(&self) -> Option<String> {
        Some(self.layer_type.as_ref()?.escape_debug().to_string())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, tower) in self.towers.iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n" };
            writeln!(f, "{gap}{}", tower.title())?;
            for rotation in &tower.rotations {
                write_rotation(f, rotation, self.seq_len)?;
            }
            if !tower.unrotated_layers.is_empty() {
                writeln!(
                    f,
                    "\n  layers {} are not rotated",
                    runs(&tower.unrotated_layers)
                )?;
            }
            for scale in &tower.query_scale {
                let (layers, value) = (runs(&scale.layers), scale.value);
                write!(f, "\n  layers {layers} scale q by {value:.6}")?;
                match scale.grows_with_position {
                    true => writeln!(
                        f,
                        " at length {}, and by more at later positions",
                        self.seq_len
                    )?,
                    false => writeln!(f)?,
                }
            }
            match &tower.position_ids {
                IdsReport::Rule { rule, settings, .. } => {
                    writeln!(f, "\n  position ids: {rule}")?;
                    write_settings(f, settings)?;
                }
                IdsReport::Refused { refused } => writeln!(f, "\n  no position ids: {refused}")?,
            }
            if !tower.notes.is_empty() {
                writeln!(f)?;
            }
            for note in &tower.notes {
                writeln!(f, "  note: {note}")?;
            }
        }
        match &self.vision_not_shown {
            Some(why) => writeln!(f, "\nvision tower not shown: {why}"),
            None => Ok(()),
        }
    }
}

fn write_rotation(
    f: &mut fmt::Formatter,
    rotation: &RotationReport,
    seq_len: usize,
) -> fmt::Result {
    let name = rotation.name().map(|name| name + " ").unwrap_or_default();
    writeln!(f, "\n  {name}layers {}", runs(&rotation.layers))?;
    write_settings(f, &rotation.settings)?;
    let mut row = |key: &str, value: &str, origin: &str| write_row(f, key, value, origin);
    let Range { start, end } = rotation.rotary_channels;
    row("rotated channels", &format!("{start}..{end}"), "result")?;
    let at_length = format!("result at length {seq_len}");
    let (first, last) = (
        rotation.inv_freq[0],
        rotation.inv_freq[rotation.inv_freq.len() - 1],
    );
    row(
        "frequencies",
        &format!("{first:.3e} to {last:.3e}"),
        &at_length,
    )?;
    row(
        "attention factor",
        &format!("{:.6}", rotation.attention_factor),
        &at_length,
    )?;
    if rotation.softmax_scale_factor != 1.0 {
        let factor = format!("{:.6}", rotation.softmax_scale_factor);
        row(
            "softmax scale factor",
            &factor,
            "result, for attention to apply",
        )?;
    }
    Ok(())
}

fn write_settings(f: &mut fmt::Formatter, settings: &[Setting]) -> fmt::Result {
    for setting in settings {
        let origin = match setting.origin() {
            Origin::File => format!("file: {}", setting.source()),
            Origin::Derived => format!("= {}", setting.source()),
            Origin::Default => "model default".to_owned(),
            _ => "override".to_owned(),
        };
        write_row(f, setting.key(), &brief(setting.value()), &origin)?;
    }
    Ok(())
}

fn write_row(f: &mut fmt::Formatter, key: &str, value: &str, origin: &str) -> fmt::Result {
    writeln!(f, "    {key:<33}{value:<22} {origin}")
}

fn brief(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) if items.len() > 4 => format!("{} numbers", items.len()),
        _ => value.to_string(),
    }
}

/// `0-4, 6-10, 12`
fn runs(layers: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = layers.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    if runs.is_empty() {
        "(not listed)".to_owned()
    } else {
        runs.join(", ")
    }
}
