//! Packing, padding, later turns and decoding do not change a sample's ids.

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::ConfigReader;
use candle_rope::positions::{Grid, NextId, Numbering, Prompt};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::{axes, row};

const WORD: u32 = 1;
const IMAGE: u32 = 2;
const VIDEO: u32 = 3;
const AUDIO: u32 = 4;
const AUDIO_START: u32 = 5;
const VIDEO_START: u32 = 6;
const VIDEO_END: u32 = 7;

/// One for each rule.
const MODELS: &[&str] = &[
    "llama",
    "paligemma",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "glm4v",
    "ernie4_5_vl_moe",
    "hy_v4_vl",
    "qwen2_5_omni_thinker",
    "qwen3_omni_moe_thinker",
];

fn numbering(model: &str) -> Result<Numbering> {
    let config = json!({"model_type": model, "image_token_id": IMAGE, "video_token_id": VIDEO,
        "audio_token_id": AUDIO, "audio_start_token_id": AUDIO_START,
        "video_start_token_id": VIDEO_START, "video_end_token_id": VIDEO_END});
    Ok(ConfigReader::new().read_numbering(config.to_string())?)
}

/// Sizes are in tokens.
#[derive(Clone, Debug)]
enum Part {
    Words(usize),
    Image(usize, usize),
    /// With its seconds for each frame, and the places at which a token of audio is put in.
    Video([usize; 3], f32, Vec<usize>),
}

fn chat() -> impl Strategy<Value = Vec<Part>> {
    let video = ([1..4usize, 1..4, 1..9], 0.01..2f32, vec(0..99usize, 0..5));
    let part = prop_oneof![
        (0..4usize).prop_map(Part::Words),
        (1..4usize, 1..4usize).prop_map(|(rows, columns)| Part::Image(rows, columns)),
        video.prop_map(|(sizes, seconds, audio)| Part::Video(sizes, seconds, audio)),
    ];
    vec(part, 0..5)
}

/// What a processor makes of some parts.
#[derive(Default)]
struct Processed {
    tokens: Vec<u32>,
    images: Vec<Grid>,
    videos: Vec<Grid>,
    seconds: Vec<f32>,
}

impl Processed {
    fn new(model: &str, parts: &[Part]) -> Self {
        let mut all = Self::default();
        let frame = |token, rows: usize, columns: usize| {
            vec![token; rows * (columns + usize::from(model == "hy_v4_vl"))]
        };
        let marked = |tokens: Vec<u32>| [vec![WORD], tokens, vec![WORD]].concat();
        for part in parts {
            let tokens = match *part {
                Part::Words(words) => vec![WORD; words],
                _ if model == "llama" => vec![WORD],
                Part::Image(rows, columns) => {
                    all.images.push(Grid::image(2 * rows, 2 * columns));
                    marked(frame(IMAGE, rows, columns))
                }
                Part::Video([frames, rows, columns], seconds, ref audio) => {
                    let unmerged = frames << usize::from(model == "ernie4_5_vl_moe");
                    all.videos
                        .push(Grid::video(unmerged, 2 * rows, 2 * columns));
                    all.seconds.push(seconds);
                    let mut run = frame(VIDEO, rows, columns).repeat(frames);
                    match model {
                        "qwen3_vl" => marked(frame(VIDEO, rows, columns)).repeat(frames),
                        "glm4v" => {
                            let runs = marked(frame(IMAGE, rows, columns)).repeat(frames);
                            [vec![VIDEO_START], runs, vec![VIDEO_END]].concat()
                        }
                        _ if model.contains("omni") && !audio.is_empty() => {
                            for place in audio {
                                run.insert(1 + place.min(&(run.len() - 1)), AUDIO);
                            }
                            marked([vec![AUDIO_START], run, vec![WORD]].concat())
                        }
                        _ => marked(run),
                    }
                }
            };
            all.tokens.extend(tokens);
        }
        all
    }

    fn prompt(&self, numbering: &Numbering, input_ids: &Tensor) -> Prompt {
        (numbering.prompt(input_ids))
            .with_images(&self.images[..])
            .with_videos(&self.videos[..])
            .with_seconds_per_frame(&self.seconds[..])
    }
}

/// Ids of one row as `[axes][tokens]`, and where the row goes on.
type Numbered = (Vec<Vec<f64>>, NextId);

fn lists(ids: &Tensor, row: usize, tokens: impl Iterator<Item = usize> + Clone) -> Vec<Vec<f64>> {
    let ids = ids.to_dtype(DType::F64).unwrap().to_vec3::<f64>().unwrap();
    let picked = |axis: &Vec<Vec<f64>>| tokens.clone().map(|token| axis[row][token]).collect();
    ids.iter().map(picked).collect()
}

fn alone(model: &str, parts: &[Part], first: Option<NextId>) -> Result<Numbered> {
    let sample = Processed::new(model, parts);
    let mut prompt = sample.prompt(&numbering(model)?, &row(&sample.tokens));
    if let Some(first) = first {
        prompt = prompt.with_first_ids([first]);
    }
    let positions = prompt.positions()?;
    let ids = lists(positions.ids(), 0, 0..sample.tokens.len());
    Ok((ids, positions.next_ids()[0]))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn packing_changes_no_sample(model in select(MODELS), chats in vec(chat(), 1..4)) {
        let mut bounds = vec![0];
        for chat in &chats {
            bounds.push(bounds[bounds.len() - 1] + Processed::new(model, chat).tokens.len());
        }
        let all = Processed::new(model, &chats.concat());
        let cu_seqlens = Tensor::from_iter(bounds.iter().map(|&at| at as u32), &Device::Cpu)?;
        let prompt = all.prompt(&numbering(model)?, &row(&all.tokens));
        let packed = prompt.with_cu_seqlens(&cu_seqlens).positions()?;
        for (index, chat) in chats.iter().enumerate() {
            let ids = lists(packed.ids(), 0, bounds[index]..bounds[index + 1]);
            prop_assert_eq!((ids, packed.next_ids()[index]), alone(model, chat, None)?);
        }
    }

    #[test]
    fn padding_anywhere_changes_no_sample(
        model in select(MODELS),
        chats in vec(chat(), 1..4),
        places in vec(0..400usize, 1..5),
        padding in WORD..=VIDEO_END,
    ) {
        let tokens = |chat: &Vec<Part>| Processed::new(model, chat).tokens.into_iter().map(Some);
        let mut rows: Vec<Vec<_>> = chats.iter().map(|chat| tokens(chat).collect()).collect();
        let width = rows.iter().map(Vec::len).max().unwrap() + 2;
        for row in &mut rows {
            for place in places.iter().cycle().take(width - row.len()) {
                row.insert(place % (row.len() + 1), None);
            }
        }
        let tensor = |of: &dyn Fn(&Option<u32>) -> u32| {
            Tensor::from_iter(rows.iter().flatten().map(of), &Device::Cpu)?.reshape(((), width))
        };
        let padded = Processed::new(model, &chats.concat())
            .prompt(&numbering(model)?, &tensor(&|token| token.unwrap_or(padding))?)
            .with_attention_mask(&tensor(&|token| token.is_some().into())?)
            .positions()?;
        for (index, (chat, row)) in chats.iter().zip(&rows).enumerate() {
            let ids = lists(padded.ids(), index, (0..width).filter(|&at| row[at].is_some()));
            prop_assert_eq!((ids, padded.next_ids()[index]), alone(model, chat, None)?);
            let holes = lists(padded.ids(), index, (0..width).filter(|&at| row[at].is_none()));
            prop_assert!(holes.concat().iter().all(|&id| id == 0.));
        }
    }

    #[test]
    fn turns_have_the_ids_of_the_whole_chat(model in select(MODELS), turns in vec(chat(), 1..4)) {
        let (mut ids, mut next) = alone(model, &turns[0], None)?;
        for turn in &turns[1..] {
            let later;
            (later, next) = alone(model, turn, Some(next))?;
            ids.iter_mut().zip(later).for_each(|(axis, later)| axis.extend(later));
        }
        prop_assert_eq!((ids, next), alone(model, &turns.concat(), None)?);
    }

    #[test]
    fn generated_tokens_follow_the_largest_id_and_the_next_turn_follows_them(
        model in select(MODELS),
        chat in chat(),
        steps in 1..4usize,
    ) {
        let (ids, next) = alone(model, &[&[Part::Words(1)], &chat[..]].concat(), None)?;
        let largest = ids.concat().into_iter().fold(0., f64::max);
        let decoded = numbering(model)?.decode_ids(&[NextId::new(0.), next], 0..steps + 1)?;
        let decoded = lists(&decoded, 1, 0..steps + 1);
        prop_assert_eq!(decoded.len(), ids.len());
        let (turn, _) = alone(model, &[Part::Words(1)], Some(next.after(steps)))?;
        for (decoded, turn) in decoded.iter().zip(turn) {
            // Fractional ids are each rounded to f32.
            prop_assert!((decoded[0] - largest - 1.).abs() <= decoded[0] * f64::from(f32::EPSILON));
            prop_assert_eq!(decoded[steps], turn[0]);
        }
    }
}

#[test]
fn a_packed_row_may_end_in_padding_and_go_on_from_a_cache() -> Result<()> {
    let positions = (numbering("llama")?.prompt(&row(&[WORD; 6])))
        .with_attention_mask(&row(&[1, 1, 1, 1, 1, 0]))
        .with_cu_seqlens(&Tensor::new(&[0u32, 2, 2, 5], &Device::Cpu)?)
        .with_first_ids([40., 7., 0.].map(NextId::new))
        .positions()?;
    assert_eq!(axes(positions.ids()), [[40, 41, 0, 1, 2, 0]]);
    let decoded = positions.decode_ids(1..2)?;
    assert_eq!(decoded.to_vec3::<i64>()?, [[[43], [8], [4]]]);
    Ok(())
}

#[test]
fn models_without_blocks_count_images_as_text() -> Result<()> {
    let ids = |model| -> Result<_> {
        let prompt = numbering(model)?.prompt(&row(&[WORD, IMAGE, IMAGE]));
        let positions = prompt.with_images([Grid::image(2, 4)]).positions()?;
        Ok(axes(positions.ids()))
    };
    assert_eq!(ids("exaone4_5")?, [[0, 1, 2]]);
    assert_eq!(ids("paligemma")?, [[1, 2, 3]]);
    assert_eq!(ids("minicpmv4_6")?, [[0, 1, 2]; 3]);
    Ok(())
}
