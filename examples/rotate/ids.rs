//! Position ids from the tensors that a model's processor makes, under transformers' names.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Tensor};
use candle_rope::positions::{Grid, Input, NextId, Numbering};

use crate::tensor_file::TensorFile;

pub type Tensors = HashMap<String, Tensor>;

const DECODE_STEPS: usize = 3;
const GRIDS: [&str; 2] = ["image_grid_thw", "video_grid_thw"];
/// The names under which Gemma 4's processor gives ids of its own.
const OWN_IDS: [&str; 3] = [
    "image_position_ids",
    "pixel_position_ids",
    "video_position_ids",
];

/// Gives `position_ids`, and whatever else the kind of model has.
pub fn build(numbering: &Numbering, input: &TensorFile) -> Result<Tensors> {
    let built = match numbering.input() {
        Input::Prompt => of_prompt(numbering, input)?,
        Input::Patches => of_patches(numbering, input)?,
        _ => of_latents(numbering, input)?,
    };
    Ok(built
        .into_iter()
        .map(|(name, x)| (name.into(), x))
        .collect())
}

type Built = Vec<(&'static str, Tensor)>;

fn of_prompt(numbering: &Numbering, input: &TensorFile) -> Result<Built> {
    let input_ids = input.get("input_ids")?;
    let input_ids = input_ids.context("a decoder needs input_ids")?;
    let (mask, cu_seqlens) = (input.get("attention_mask")?, input.get("cu_seqlens")?);
    let mut prompt = numbering.prompt(&input_ids);
    if let Some(mask) = &mask {
        prompt = prompt.with_attention_mask(mask);
    }
    if let Some(images) = grids(input, &GRIDS[..1])? {
        prompt = prompt.with_images(images);
    }
    if let Some(videos) = grids(input, &GRIDS[1..])? {
        prompt = prompt.with_videos(videos);
    }
    if let Some((name, x)) = one_of(input, &["second_per_grid_ts", "video_second_per_grid"])? {
        let seconds: Vec<_> = list(name, &x)?.into_iter().map(|x| x as f32).collect();
        prompt = prompt.with_seconds_per_frame(seconds);
    }
    if let Some(cu_seqlens) = &cu_seqlens {
        prompt = prompt.with_cu_seqlens(cu_seqlens);
    }
    if let Some((name, x)) = one_of(input, &["first_ids"])? {
        let first_ids: Vec<_> = list(name, &x)?.into_iter().map(NextId::new).collect();
        prompt = prompt.with_first_ids(first_ids);
    }
    let positions = prompt.positions()?;
    let decode_ids = positions.decode_ids(0..DECODE_STEPS)?;
    Ok(vec![
        ("position_ids", positions.ids().clone()),
        ("decode_position_ids", decode_ids),
    ])
}

fn of_patches(numbering: &Numbering, input: &TensorFile) -> Result<Built> {
    let own_ids = one_of(input, &OWN_IDS)?;
    let positions = match (own_ids, grids(input, &GRIDS)?, input.get("image_sizes")?) {
        (Some((_, ids)), ..) => numbering.patches_at(&ids)?,
        (_, Some(grids), _) => numbering.patches(grids)?,
        (.., Some(sizes)) => numbering.patches(numbering.grids(&sizes)?)?,
        _ => bail!(
            "a vision tower needs image_grid_thw, video_grid_thw, image_sizes, image_position_ids \
             or video_position_ids"
        ),
    };
    let mut built = vec![("position_ids", positions.ids().clone())];
    if let Some(windows) = positions.windows() {
        let boundaries = windows.boundaries().iter().map(|&patch| patch as i64);
        let boundaries = Tensor::from_iter(boundaries, positions.ids().device())?;
        built.push(("window_index", windows.block_order().to_dtype(DType::I64)?));
        built.push(("cu_window_seqlens", boundaries));
    }
    Ok(built)
}

fn of_latents(numbering: &Numbering, input: &TensorFile) -> Result<Built> {
    let grids = grids(input, &GRIDS)?;
    let grids = grids.context("a diffusion transformer needs image_grid_thw or video_grid_thw")?;
    let mut numbering = numbering.clone();
    if let Some(frame) = count(input, "first_frame")? {
        numbering = numbering.with_first_frame(frame)?;
    }
    if let Some(fps) = number(input, "fps")? {
        numbering = numbering.with_fps(fps as f32)?;
    }
    let positions = match count(input, "text_tokens")? {
        Some(count) => numbering.latents(&grids, count)?,
        None => {
            let positions = numbering.latents(&grids, 1)?;
            let has_text = !positions.text().is_empty();
            ensure!(
                !has_text,
                "this model numbers its text, so it needs text_tokens"
            );
            positions
        }
    };
    Ok(vec![("position_ids", positions.ids().clone())])
}

fn grids(input: &TensorFile, names: &[&'static str]) -> Result<Option<Vec<Grid>>> {
    let read = |(name, tensor)| Grid::from_thw(&tensor).context(name);
    one_of(input, names)?.map(read).transpose()
}

/// The tensor that has one of these names, which stand for the same thing.
fn one_of(input: &TensorFile, names: &[&'static str]) -> Result<Option<(&'static str, Tensor)>> {
    let mut found = names.iter().filter(|name| input.has(name));
    match (found.next(), found.next()) {
        (Some(a), Some(b)) => bail!("it must have only one of {a} and {b}, got both"),
        (Some(&name), None) => Ok(input.get(name)?.map(|tensor| (name, tensor))),
        (None, _) => Ok(None),
    }
}

fn number(input: &TensorFile, name: &str) -> Result<Option<f64>> {
    match input
        .get(name)?
        .as_ref()
        .map(numbers)
        .transpose()?
        .as_deref()
    {
        None => Ok(None),
        Some(&[number]) => Ok(Some(number)),
        Some(got) => bail!("{name} must hold one number, got {}", got.len()),
    }
}

fn count(input: &TensorFile, name: &str) -> Result<Option<usize>> {
    match number(input, name)? {
        Some(got) if !(got >= 0. && got.fract() == 0.) => {
            bail!("{name} must be a whole number of at least 0, got {got}")
        }
        number => Ok(number.map(|number| number as usize)),
    }
}

fn list(name: &str, tensor: &Tensor) -> Result<Vec<f64>> {
    let shape = tensor.dims();
    ensure!(
        shape.len() == 1,
        "{name} must be a list, got shape {shape:?}"
    );
    numbers(tensor)
}

fn numbers(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}
