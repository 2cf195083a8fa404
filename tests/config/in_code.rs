//! Parameters built in code, and overrides.

use candle_rope::{
    AxialLayout, ConfigReader, Frequencies, MropeLayout, RopeConfig, RopeParameters,
};
use serde_json::json;

use crate::{assert_refused, assert_same_rotation, model, read};

fn built(parameters: RopeParameters) -> RopeConfig {
    RopeConfig::new(32, parameters).unwrap()
}

#[test]
fn each_builder_writes_the_keys_of_transformers() {
    let yarn = RopeParameters::yarn(4.0)
        .with_betas(8.0, 2.0)
        .with_mscales(1.3, 0.6)
        .without_truncation();
    let cases = [
        (
            RopeParameters::unscaled().with_theta(500.0),
            json!({"rope_type": "default", "rope_theta": 500}),
        ),
        (
            RopeParameters::linear(2.5),
            json!({"rope_type": "linear", "factor": 2.5}),
        ),
        (
            RopeParameters::dynamic(2.0),
            json!({"rope_type": "dynamic", "factor": 2}),
        ),
        (
            RopeParameters::ntk(8.0),
            json!({"rope_type": "dynamic", "alpha": 8}),
        ),
        (
            RopeParameters::proportional(0.5),
            json!({"rope_type": "proportional", "partial_rotary_factor": 0.5}),
        ),
        (
            RopeParameters::llama3(8.0, 1.0, 4.0),
            json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}),
        ),
        (
            RopeParameters::longrope(&[1.5; 16], &[3.0; 16]).with_attention_factor(1.2),
            json!({"rope_type": "longrope", "short_factor": vec![1.5; 16], "long_factor": vec![3; 16], "attention_factor": 1.2}),
        ),
        (
            yarn,
            json!({"rope_type": "yarn", "factor": 4, "beta_fast": 8, "beta_slow": 2, "mscale": 1.3, "mscale_all_dim": 0.6, "truncate": false}),
        ),
    ];
    for (parameters, keys) in cases {
        assert_eq!(json!(parameters), keys);
        assert_eq!(
            serde_json::from_value::<RopeParameters>(keys.clone()).unwrap(),
            parameters
        );
        let in_code = built(parameters.with_original_max_position_embeddings(2048));
        assert_same_rotation(
            &in_code,
            &read(&model("llama", json!({"rope_parameters": keys}))),
        );
    }
}

#[test]
fn values_from_code_are_checked_like_a_file() {
    let new = RopeConfig::new;
    assert_refused(
        new(32, RopeParameters::linear(f64::NAN)),
        &["factor", "NaN"],
    );
    assert_refused(
        new(32, RopeParameters::yarn(2.0)),
        &["original_max_position_embeddings"],
    );
    assert_refused(
        new(32, RopeParameters::longrope(&[1.0], &[1.0])),
        &["short_factor", "16"],
    );
    assert_refused(new(0, RopeParameters::default()), &["head_dim", "got 0"]);
    assert_refused(new(usize::MAX, RopeParameters::default()), &["head_dim"]);
    assert_refused(
        r#"{"rope_type": "spiral"}"#.parse::<RopeParameters>(),
        &["spiral"],
    );
    assert_refused(
        r#"{"mrope_layout": "zigzag"}"#.parse::<RopeParameters>(),
        &["mrope_layout", "zigzag", "cyclic"],
    );
    let nested = serde_json::from_str::<RopeParameters>(r#"{"full_attention": {"factor": 0}}"#);
    assert!(
        nested
            .unwrap_err()
            .to_string()
            .starts_with("full_attention.factor must be")
    );
}

#[test]
fn overrides_are_laid_over_the_file_key_by_key() {
    let qwen = |scaling| {
        read(&model(
            "qwen2",
            json!({"rope_theta": 1e6, "rope_scaling": scaling}),
        ))
    };
    let yarn = |factor| qwen(json!({"type": "yarn", "factor": factor}));
    let over =
        |config: RopeConfig, json: &str| config.with_parameters(json.parse().unwrap()).unwrap();

    let stretched = qwen(json!(null))
        .with_parameters(RopeParameters::yarn(4.0))
        .unwrap();
    assert_same_rotation(&stretched, &yarn(4));
    assert_same_rotation(&over(stretched.clone(), r#"{"factor": 8}"#), &yarn(8));
    assert_same_rotation(
        &over(stretched, r#"{"type": "default"}"#),
        &qwen(json!(null)),
    );
    let fixed = qwen(json!({"type": "yarn", "factor": 4, "attention_factor": 2}));
    assert_same_rotation(&over(fixed, r#"{"attention_factor": null}"#), &yarn(4));
}

#[test]
fn a_reader_can_complete_a_file() {
    let file = model("llama", json!({"rope_scaling": {"type": "linear"}})).to_string();
    let reader = ConfigReader::new().parameters(RopeParameters::default().with_factor(2.0));
    assert_same_rotation(
        &reader.read(file).unwrap(),
        &built(RopeParameters::linear(2.0)),
    );
}

#[test]
fn a_fixed_alpha_is_a_larger_base() {
    let ntk = built(RopeParameters::ntk(8.0))
        .frequencies(1 << 30)
        .unwrap();
    let theta = 1e4 * 8f64.powf(32.0 / 30.0);
    let plain = built(RopeParameters::default().with_theta(theta))
        .frequencies(1)
        .unwrap();
    for (ours, expected) in ntk.inv_freq().iter().zip(plain.inv_freq()) {
        assert!((ours / expected - 1.0).abs() < 1e-12);
    }
}

#[test]
fn only_latent_attention_corrects_its_softmax_scale() {
    let yarn = json!({"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1});
    let factor = |name| {
        read(&model(name, json!({"rope_scaling": yarn})))
            .softmax_scale_factor()
            .unwrap()
    };
    assert!((factor("deepseek_v3") - (1.0 + 0.1 * 40f64.ln()).powi(2)).abs() < 1e-12);
    assert_eq!(factor("ministral3"), 1.0);
    assert_eq!(
        read(&model("deepseek_v3", json!({})))
            .softmax_scale_factor()
            .unwrap(),
        1.0
    );
}

#[test]
fn mrope_layouts_match_their_diagrams() {
    let cases = [
        (
            MropeLayout::Contiguous,
            [4, 2, 2],
            [0, 0, 0, 0, 1, 1, 2, 2],
            3,
        ),
        (MropeLayout::Contiguous, [8, 0, 0], [0; 8], 3),
        (MropeLayout::Cyclic, [4, 2, 2], [0, 1, 2, 0, 1, 2, 0, 0], 3),
        (
            MropeLayout::SpatialFirst,
            [2, 2, 4],
            [1, 2, 1, 2, 0, 0, 0, 0],
            3,
        ),
        (
            MropeLayout::Alternating,
            [0; 3],
            [0, 1, 0, 1, 0, 1, 0, 1],
            2,
        ),
    ];
    for (layout, section, axes, axis_count) in cases {
        let parameters = match RopeParameters::default().with_mrope_layout(layout) {
            parameters if layout == MropeLayout::Alternating => parameters,
            parameters => parameters.with_mrope_section(section),
        };
        let frequencies = RopeConfig::new(16, parameters)
            .unwrap()
            .frequencies(1)
            .unwrap();
        assert_eq!(
            (frequencies.axes(), frequencies.axis_count()),
            (&axes[..], axis_count)
        );
    }
}

#[test]
fn axial_layouts_match_their_models() {
    let cases = [
        (AxialLayout::RowsFirst, "mlcd"),
        (AxialLayout::ColumnsFirst, "step3p5_vision"),
        (AxialLayout::AlternatingRowFirst, "efficientloftr"),
        (AxialLayout::AlternatingColumnFirst, "kimi_k25_vision"),
        (AxialLayout::Staggered, "pixtral"),
        (AxialLayout::Normalized, "dinov3_vit"),
        (AxialLayout::TimeRowsColumns, "minimax_m3_vl_vision"),
    ];
    for (layout, model_type) in cases {
        let tower = read(&model(model_type, json!({"rope_theta": 50})));
        let parameters = RopeParameters::axial(layout).with_theta(50.0);
        let in_code = RopeConfig::new(tower.head_dim().unwrap(), parameters).unwrap();
        assert_eq!(
            in_code.frequencies(1).unwrap(),
            tower.frequencies(1).unwrap()
        );
    }
}

#[test]
fn axial_rope_cannot_be_scaled() {
    let axial = RopeParameters::axial(AxialLayout::RowsFirst);
    assert_refused(
        RopeConfig::new(32, axial.clone().with_factor(2.0)),
        &["factor", "axial"],
    );
    assert_refused(
        built(axial).with_parameters(RopeParameters::linear(2.0)),
        &["linear", "axial"],
    );
}

#[test]
fn frequencies_of_ones_own_are_checked() {
    let two = || Frequencies::new(vec![1.0, 0.0]).unwrap();
    assert_refused(Frequencies::new(vec![]), &["inv_freq"]);
    assert_refused(
        Frequencies::new(vec![1.0, f64::NAN]),
        &["inv_freq[1]", "NaN"],
    );
    assert_refused(two().with_axes(vec![0]), &["axes", "2 pairs", "got 1"]);
    assert_refused(two().with_axes(vec![0, usize::MAX]), &["axes", "below 16"]);
    assert_refused(
        two().with_attention_factor(0.0),
        &["attention_factor", "0.0"],
    );
}
