//! What a `Numbering` makes of unusual input, and what it refuses.

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::positions::{Grid, NextId};
use candle_rope::{ConfigReader, RotaryEmbedding, Tower};
use serde_json::json;

use crate::from_file::{numbering, tower};
use crate::{axes, ids_of_mask, refused, row};

#[test]
fn lengths_that_do_not_add_up() -> Result<()> {
    let numbering = numbering(json!({"model_type": "qwen2_vl", "image_token_id": 2}))?;
    let prompt = || {
        numbering
            .prompt(&row(&[1, 2, 2, 1]))
            .with_images([Grid::image(2, 4)])
    };
    let packed = |bounds: &[f32]| {
        let bounds = Tensor::new(bounds, &Device::Cpu)?;
        prompt().with_cu_seqlens(&bounds).positions()
    };
    refused(packed(&[]), &["cu_seqlens", "got [0]"]);
    refused(packed(&[1., 4.]), &["cu_seqlens", "got 1"]);
    refused(packed(&[0., 3.]), &["cu_seqlens", "4 tokens", "got 3"]);
    refused(packed(&[0., 5.]), &["cu_seqlens", "4 tokens", "got 5"]);
    refused(packed(&[0., 9., 4.]), &["cu_seqlens", "got 4 after 9"]);
    refused(packed(&[0., 0.5, 4.]), &["cu_seqlens", "got 0.5"]);
    refused(packed(&[0., f32::NAN, 4.]), &["cu_seqlens", "got NaN"]);
    refused(packed(&[0., 2., 4.]), &["[0, 1] has 1 tokens", "makes 2"]);

    let two_rows = numbering.prompt(&row(&[1; 4]).reshape((2, 2))?);
    let two_rows = two_rows.with_cu_seqlens(&Tensor::new(&[0u32, 4], &Device::Cpu)?);
    refused(two_rows.positions(), &["cu_seqlens", "got [2, 2]"]);

    let from = |ids: &[f64]| {
        let ids: Vec<_> = ids.iter().copied().map(NextId::new).collect();
        prompt().with_first_ids(ids).positions()
    };
    refused(from(&[1., 2.]), &["first_ids", "1 samples", "got 2"]);
    for id in [-1., 0.5, f64::NAN, 1e18] {
        refused(from(&[id]), &["first_ids", &format!("got {id}")]);
        refused(
            numbering.decode_ids(&[NextId::new(id)], 0..1),
            &["next_ids"],
        );
    }
    Ok(())
}

#[test]
fn videos_that_break_their_rule() -> Result<()> {
    let (word, video, audio, audio_start) = (1, 151656, 151646, 151647);
    let omni = numbering(json!({"model_type": "qwen2_5_omni"}))?;
    let prompt = |tokens: &[u32]| {
        omni.prompt(&row(tokens))
            .with_videos([Grid::video(1, 2, 2)])
    };
    let timed = |tokens: &[u32]| prompt(tokens).with_seconds_per_frame([1.]).positions();
    refused(
        prompt(&[video]).positions(),
        &["video_second_per_grid", "1 videos"],
    );
    refused(
        timed(&[word, video, audio]),
        &["[0, 1]", "audio_start_token_id"],
    );
    refused(
        timed(&[audio_start, video, audio, word, word]),
        &["two markers"],
    );
    refused(
        timed(&[word, audio_start, video, audio, word]),
        &["two markers"],
    );

    let ernie = numbering(json!({"model_type": "ernie4_5_vl_moe"}))?;
    let odd = ernie
        .prompt(&row(&[103367]))
        .with_videos([Grid::video(3, 2, 2)]);
    refused(odd.positions(), &["temporal_merge_size 2", "[3, 2, 2]"]);

    let fractional = ConfigReader::new().read_numbering(r#"{"model_type": "qwen3_omni_moe"}"#)?;
    let late = fractional.prompt(&row(&[word; 2]));
    let late = late.with_first_ids([NextId::new(16_777_215.)]);
    refused(late.positions(), &["2^24", "got 16777217"]);
    Ok(())
}

#[test]
fn input_that_a_tower_does_not_take() -> Result<()> {
    let of = |name| tower(json!({"model_type": name}));
    let (wide, tall) = (Grid::image(2, 4), Grid::image(4, 2));
    refused(
        of("dinov3_vit")?.patches([wide, tall]),
        &["one size", "[1, 4, 2]"],
    );
    refused(
        of("llama4")?.patches([wide]),
        &["[1, 32, 32]", "got [1, 2, 4]"],
    );
    refused(
        of("inkling2")?.patches([Grid::video(2, 1, 1)]),
        &["1 frame"],
    );
    refused(
        of("pixtral")?.grids(&row(&[15, 64])),
        &["16 x 16", "[15, 64]"],
    );
    refused(of("qwen2_vl")?.grids(&row(&[56, 56])), &["image_grid_thw"]);
    let xy = Tensor::new(&[[[0i64, -2]]], &Device::Cpu)?;
    refused(of("gemma4_vision")?.patches_at(&xy), &["got -2"]);
    refused(
        of("gemma4_vision")?.patches_at(&row(&[0, 0])),
        &["got [1, 2]"],
    );
    refused(of("pixtral")?.patches_at(&xy), &["pixtral", "takes grids"]);
    refused(
        of("pixtral")?.prompt(&row(&[1])).positions(),
        &["Numbering::patches"],
    );
    Ok(())
}

#[test]
fn towers_that_take_a_batch_or_no_processor() -> Result<()> {
    let dino = tower(json!({"model_type": "dinov3_vit", "patch_size": [8, 4]}))?;
    let grids = dino.grids(&row(&[8, 9]).repeat((3, 1))?)?;
    let shared = dino.patches(grids)?.ids().to_vec3::<f32>()?;
    assert_eq!(shared, [[[0., 0., 0.]], [[0., -0.5, 0.5]]]);

    let of = |name| tower(json!({"model_type": name}));
    let padded = of("gemma4_vision")?.patches([Grid::image(2, 1), Grid::image(1, 1)])?;
    assert_eq!(
        padded.ids().to_vec3::<i64>()?,
        [[[0, 1], [0, -1]], [[0, 0], [0, -1]]]
    );
    let ids =
        |name| Ok::<_, candle_core::Error>(axes(of(name)?.patches([Grid::image(1, 2)])?.ids()));
    assert_eq!(ids("efficientloftr")?, [[1, 1], [1, 2]]);
    assert_eq!(ids("sam2_video")?, [[0, 0], [0, 1]]);
    Ok(())
}

#[test]
fn a_bad_entry_far_into_a_tensor_is_named_by_its_place() -> Result<()> {
    let mask = row(&[vec![1; 9000], vec![2; 1000]].concat()).reshape((2, ()))?;
    refused(ids_of_mask(&mask), &["got 2 at [1, 4000]"]);
    refused(
        ids_of_mask(&mask.to_dtype(DType::F32)?),
        &["got 2 at [1, 4000]"],
    );
    Ok(())
}

#[test]
fn hidden_states_move_as_their_ids_do() -> Result<()> {
    let grids = [Grid::image(10, 12)];
    let merged = tower(json!({"model_type": "qwen2_vl"}))?.patches(grids)?;
    let windowed = tower(json!({"model_type": "qwen2_5_vl"}))?.patches(grids)?;
    assert!(merged.windows().is_none());
    let windows = windowed.windows().unwrap();
    assert_eq!(windows.boundaries(), [0, 64, 96, 112, 120]);

    let states = merged.ids().squeeze(1)?.t()?;
    let arranged = windows.arrange(&states)?;
    assert_eq!(arranged.t()?.to_vec2::<i64>()?, axes(windowed.ids()));
    let of_blocks = |x: &Tensor| x.reshape(((), 8));
    let restored = windows.restore(&of_blocks(&arranged)?)?;
    assert_eq!(
        restored.to_vec2::<i64>()?,
        of_blocks(&states)?.to_vec2::<i64>()?
    );
    refused(
        windows.arrange(merged.ids()),
        &["120 patches", "[2, 1, 120]"],
    );
    Ok(())
}

#[test]
fn each_frame_of_a_gemma_4_video_is_a_row_of_the_batch() -> Result<()> {
    let xy = Tensor::arange(-1i64, 23, &Device::Cpu)?.reshape((2, 3, 2, 2))?;
    let gemma = tower(json!({"model_type": "gemma4_vision"}))?;
    let ids = |xy: &Tensor| gemma.patches_at(xy)?.ids().to_vec3::<i64>();
    assert_eq!(ids(&xy)?, ids(&xy.flatten_to(1)?)?);
    assert_eq!(
        (&ids(&xy)?[0][5], &ids(&xy)?[1][0]),
        (&vec![20, 22], &vec![-1, 1])
    );
    refused(
        ids(&xy.to_dtype(DType::F32)?.neg()?),
        &["video_position_ids", "got -2 at [0, 0, 1, 1]"],
    );
    Ok(())
}

#[test]
fn every_tensor_may_be_fp8() -> Result<()> {
    let fp8 = |x: Tensor| x.to_dtype(DType::F32)?.to_dtype(DType::F8E4M3);
    let mask = fp8(row(&[0, 1, 1]))?;
    assert_eq!(ids_of_mask(&mask)?.to_vec2::<i64>()?, [[0, 0, 1]]);
    let positions = numbering(json!({"model_type": "qwen2_vl", "image_token_id": 2}))?
        .prompt(&fp8(row(&[1, 2, 2]))?)
        .with_attention_mask(&mask)
        .with_images(Grid::from_thw(&fp8(row(&[1, 2, 4]))?)?)
        .with_cu_seqlens(&fp8(row(&[0, 3]).squeeze(0)?)?)
        .positions()?;
    assert_eq!(axes(positions.ids()), [[0, 0, 0], [0, 0, 0], [0, 0, 1]]);

    let gemma = tower(json!({"model_type": "gemma4_vision"}))?;
    assert_eq!(gemma.grids(&fp8(row(&[16, 32]))?)?, [Grid::image(1, 2)]);
    let patches = gemma.patches_at(&fp8(row(&[3, 1]).unsqueeze(0)?)?)?;
    assert_eq!(axes(patches.ids()), [[1], [3]]);
    Ok(())
}

#[test]
fn ids_without_a_batch_dimension_are_told_so() -> Result<()> {
    let json = r#"{"model_type": "qwen2_vl"}"#;
    for (tower, axes) in [(Tower::Text, 3), (Tower::Vision, 2)] {
        let config = ConfigReader::new().tower(tower).read(json)?;
        let rope = RotaryEmbedding::new(&config, &Device::Cpu)?;
        let q = Tensor::zeros((1, 1, 5, config.head_dim()?), DType::F32, &Device::Cpu)?;
        let ids = Tensor::zeros((axes, 5), DType::I64, &Device::Cpu)?;
        refused(
            rope.at(&ids).and_then(|at| at.apply_one(&q)),
            &["batch dimension"],
        );
    }
    Ok(())
}
