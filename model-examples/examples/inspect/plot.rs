//! The wavelength of each pair, before and after scaling, against the context lengths.
//!
//! A pair below the trained length made a full turn in training. Most scalings leave those
//! alone and stretch the ones above it.

use std::f64::consts::TAU;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::report::{Report, RotationReport};

const PANEL: (u32, u32) = (760, 380);
const GREY: RGBColor = RGBColor(150, 150, 150);
const BLUE: RGBColor = RGBColor(0, 114, 178);
const ORANGE: RGBColor = RGBColor(213, 94, 0);
const GREEN: RGBColor = RGBColor(0, 158, 115);

/// An SVG with one panel for each rotation.
pub fn draw(report: &Report) -> Result<String> {
    let panels: Vec<_> = (report.towers.iter())
        .flat_map(|tower| {
            tower
                .rotations
                .iter()
                .map(move |rotation| (tower.title(), rotation))
        })
        .collect();
    let rows = panels.len().max(1);
    let mut svg = String::new();
    {
        let size = (PANEL.0, PANEL.1 * rows as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        for (area, (tower, rotation)) in page.split_evenly((rows, 1)).iter().zip(panels) {
            draw_panel(area, &tower, rotation, report.seq_len)?;
        }
        page.present()?;
    }
    Ok(svg)
}

fn draw_panel(
    area: &DrawingArea<SVGBackend, Shift>,
    tower: &str,
    rotation: &RotationReport,
    seq_len: usize,
) -> Result<()> {
    let rope_type = rotation.setting("rope_type").and_then(|name| name.as_str());
    let rope_type = rope_type.unwrap_or_default();
    let layer_type = rotation.name().map(|name| format!(", {name}"));
    let mut title = format!("{tower}{}: {rope_type}", layer_type.unwrap_or_default());
    if matches!(rope_type, "dynamic" | "longrope") {
        title += &format!(" at length {seq_len}");
    }
    let before = log_wavelengths(&rotation.unscaled_inv_freq);
    let after = log_wavelengths(&rotation.inv_freq);
    let lengths = context_lengths(rotation);

    let heights = before.iter().chain(&after).map(|&(_, height)| height);
    let heights = heights.chain(lengths.iter().map(|(_, length, _)| length.log10()));
    let (bottom, top) = heights.fold((0.0, 1.0), |(low, high), y| (y.min(low), y.max(high)));
    let (bottom, top) = (bottom.floor(), (top + 0.1).ceil());
    let pairs = rotation.inv_freq.len();
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 19))
        .margin(14)
        .x_label_area_size(42)
        .y_label_area_size(62)
        .build_cartesian_2d(0..pairs, bottom..top)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .max_light_lines(1)
        .bold_line_style(BLACK.mix(0.08))
        .label_style(("sans-serif", 15))
        .x_desc("pair")
        .y_desc("wavelength in positions")
        .y_labels(((top - bottom) as usize + 1).min(12))
        .y_label_formatter(&|power| format!("1e{power:.0}"))
        .draw()?;

    for (name, length, color) in lengths {
        let line = [(0, length.log10()), (pairs, length.log10())];
        chart
            .draw_series(LineSeries::new(line, color.stroke_width(2)))?
            .label(format!("{name}: {length}"))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], color.stroke_width(2)));
    }
    let dots = [
        ("before scaling", before, 4, GREY.into()),
        ("after scaling", after, 2, BLUE.filled()),
    ];
    for (name, points, radius, style) in dots {
        chart
            .draw_series(
                points
                    .into_iter()
                    .map(|point| Circle::new(point, radius, style)),
            )?
            .label(name)
            .legend(move |(x, y)| Circle::new((x + 9, y), radius, style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerRight)
        .label_font(("sans-serif", 15))
        .background_style(WHITE.mix(0.85))
        .border_style(GREY)
        .draw()?;
    Ok(())
}

/// A pair that stands still has no wavelength, and is left out.
fn log_wavelengths(inv_freq: &[f64]) -> Vec<(usize, f64)> {
    let heights = inv_freq.iter().map(|frequency| (TAU / frequency).log10());
    heights
        .enumerate()
        .filter(|(_, height)| height.is_finite())
        .collect()
}

fn context_lengths(rotation: &RotationReport) -> Vec<(&'static str, f64, RGBColor)> {
    let length = |key| rotation.setting(key).and_then(|length| length.as_f64());
    let advertised = length("max_position_embeddings");
    let trained = length("original_max_position_embeddings");
    let lines = [
        trained.map(|length| ("trained length", length, ORANGE)),
        (advertised.filter(|_| advertised != trained))
            .map(|length| ("context length", length, GREEN)),
    ];
    lines.into_iter().flatten().collect()
}
