//! Each kind of rule in the table of architectures.

use anyhow::Result;
use candle_rope::{ConfigReader, NoteKind, Pairing, RopeConfig, Tower};
use serde_json::{Value, json};

use crate::writer::Gguf;
use crate::{assert_close, assert_refused, common, noted, of_layer};

/// A letter for each layer: `g` for a global one, `s` for a sliding one, `-` if it is not rotated.
fn picture(config: &RopeConfig) -> String {
    let letter = |layer| match of_layer(config, layer) {
        None => '-',
        Some(part) if part.layer_types() == ["sliding_attention"] => 's',
        Some(_) => 'g',
    };
    (0..config.layer_count().unwrap()).map(letter).collect()
}

fn flags(digits: &str) -> Value {
    digits.chars().map(|digit| digit == '1').collect()
}

#[test]
#[rustfmt::skip]
fn layers_follow_the_rule_of_their_architecture() -> Result<()> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let window = json!({"attention.sliding_window": 8});
    let cases = [
        ("llama", json!({"nextn_predict_layers": 2}), "gggggggggg"),
        ("gemma3", json!({}), "gggggggggggg"),
        ("gemma3", window.clone(), "sssssgsssssg"),
        ("gemma3", json!({"attention.sliding_window": 8, PATTERN: 0}), "ssssssssssss"),
        ("gemma2", json!({PATTERN: flags("110000000011")}), "ssggggggggss"),
        ("modern-bert", window.clone(), "gssgssgssgss"),
        ("cohere2", json!({}), "sss-sss-sss-"),
        ("cohere2moe", json!({"leading_dense_block_count": 1}), "gsss-sss-sss"),
        ("exaone4", window.clone(), "gggggggggggg"),
        ("exaone4", json!({"block_count": 64}), &"sss-".repeat(16)),
        ("llama4", json!({}), "sss-sss-sss-"),
        ("llama4", json!({"attention.sliding_window": 0}), "ggggggggggg-"),
        ("smallthinker", json!({}), "gggggggggggg"),
        ("smallthinker", window.clone(), "-sss-sss-sss"),
        ("ricursive", json!({}), "ssss-ssss-ss"),
        ("flint", json!({PATTERN: flags("111111000000"), "attention.rope_pattern": flags("110000000011")}), "ss--------gg"),
        ("granite", json!({"rope.scaling.finetuned": false}), "------------"),
        ("baichuan", json!({}), "------------"),
        ("lfm2", json!({"attention.head_count_kv": [0, 0, 1, 0, 0, 1, 0, 0, 2, 0, 1, 0]}), "--g--g--g-g-"),
        ("qwen3next", json!({}), "---g---g---g"),
        ("minimax-01", json!({}), "-------g----"),
        ("zonos3", json!({"full_attention_interval": 6}), "-----g-----g"),
        ("qwen3next", json!({"attention.recurrent_layers": flags("011111111110")}), "g----------g"),
    ];
    for (architecture, keys, expected) in cases {
        let config = Gguf::new(architecture, keys.clone()).read()?;
        assert_eq!(picture(&config), expected, "{architecture} {keys}");
    }
    assert_refused(Gguf::new("mimo2", json!({})).read(), &["mimo2.attention.sliding_window_pattern is missing"]);
    assert_refused(Gguf::new("mimo2", json!({PATTERN: 4})).read(), &[PATTERN, "a flag for each layer", "got 4"]);
    assert_refused(Gguf::new("gemma2", json!({PATTERN: [true]})).read(), &[PATTERN, "12 layers", "got 1"]);
    assert_refused(Gguf::new("zonos3", json!({})).read(), &["full_attention_interval is missing"]);
    Ok(())
}

#[test]
fn a_stated_pattern_wins_over_the_rule_in_llama_cpp_with_a_note() -> Result<()> {
    let keys = json!({"attention.rope_pattern": flags("110110110110")});
    let config = Gguf::new("smollm3", keys).read()?;
    assert_eq!(picture(&config), "gg-gg-gg-gg-");
    assert_eq!(
        noted(&config, NoteKind::Departure),
        ["smollm3.attention.rope_pattern"]
    );
    Ok(())
}

#[test]
fn step35_halves_its_global_layers_and_takes_the_first_factors() -> Result<()> {
    let keys =
        json!({"attention.sliding_window_pattern": flags("011111111111"), "rope.freq_base": 100.0});
    let gguf = Gguf::new("step35", keys).with_factors("rope_freqs", &[1., 2., 4., 8.]);
    let parts = gguf.read()?.split();
    assert_close(parts[0].frequencies(1)?.inv_freq(), &[1., 0.05], "global");
    assert_close(
        parts[1].frequencies(1)?.inv_freq(),
        &[1., 0.1, 0.01, 0.001],
        "sliding",
    );
    Ok(())
}

#[test]
fn deepseek4_scales_only_its_compressed_layers_and_turns_the_last_channels() -> Result<()> {
    let keys = json!({"block_count": 2, "attention.compress_ratios": [0, 4], "rope.dimension_count": 4,
        "attention.compress_rope_freq_base": 160000.0, "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0, "rope.scaling.original_context_length": 6});
    let parts = Gguf::new("deepseek4", keys).read()?.split();
    for (part, slow) in parts.iter().zip([0.01, 0.0025 / 16.0]) {
        assert_eq!(part.rotary_channels()?, 4..8);
        assert_close(part.frequencies(1)?.inv_freq(), &[1., slow], "deepseek4");
        assert_eq!(part.frequencies(1)?.attention_factor(), 1.0);
    }
    Ok(())
}

#[test]
fn sections_make_glm4_half_split_and_are_otherwise_required_or_reported() -> Result<()> {
    const KEY: &str = "rope.dimension_sections";
    let config = Gguf::new("glm4", json!({KEY: [2, 1, 1, 0]})).read()?;
    assert_eq!(config.pairing()?, Pairing::HalfSplit);
    assert_eq!(config.frequencies(1)?.axes(), [0, 0, 1, 2]);
    let text_only = Gguf::new("glm4", json!({KEY: [0, 0, 0, 0]})).read()?;
    assert_eq!(
        (text_only.pairing()?, text_only.notes()),
        (Pairing::Interleaved, &[][..])
    );

    let stray = Gguf::new("qwen2", json!({KEY: [2, 1, 1, 0]})).read()?;
    assert_eq!(
        noted(&stray, NoteKind::NoEffect),
        ["qwen2.rope.dimension_sections"]
    );
    let reordered = json!({KEY: [2, 1, 1, 0], "rope.section_order": "zyxt"});
    let reordered = Gguf::new("qwen3vl", reordered).read()?;
    assert_eq!(
        noted(&reordered, NoteKind::Reminder),
        ["qwen3vl.rope.section_order"]
    );

    assert_refused(Gguf::new("qwen2vl", json!({})).read(), &[KEY, "missing"]);
    assert_refused(
        Gguf::new("qwen2vl", json!({KEY: [1, 1, 1, 0]})).read(),
        &[KEY, "add up"],
    );
    assert_refused(
        Gguf::new("qwen3vl", json!({KEY: [0, 0, 0, 0]})).read(),
        &[KEY, "above 0"],
    );
    assert_refused(
        Gguf::new("hunyuan_vl", json!({KEY: [1, 1, 1, 1]})).read(),
        &[KEY, "fourth"],
    );
    Ok(())
}

#[test]
fn an_unknown_architecture_is_read_once_its_pairing_is_stated() -> Result<()> {
    let keys = json!({"rope.freq_base": 16.0, "rope.freq_base_swa": 5.0});
    let gguf = Gguf::new("mine", keys).with_factors("rope_freqs", &[1., 1., 1., 2.]);
    assert_refused(
        gguf.read(),
        &["\"mine\" is unknown", "ConfigReader::pairing"],
    );
    let stated = gguf.read_with(ConfigReader::new().pairing(Pairing::Interleaved))?;
    let borrowed = gguf.read_with(ConfigReader::new().convention("llama"))?;
    for config in [stated, borrowed] {
        assert_eq!(config.pairing()?, Pairing::Interleaved);
        assert_eq!(config.frequencies(1)?.inv_freq(), [1., 0.5, 0.25, 0.0625]);
        assert_eq!(
            noted(&config, NoteKind::NoEffect),
            ["mine.rope.freq_base_swa"]
        );
    }
    assert_refused(
        gguf.read_with(ConfigReader::new().convention("lama")),
        &["lama"],
    );
    assert_refused(
        Gguf::new("mamba", json!({})).read(),
        &["\"mamba\" has no RoPE"],
    );
    let vision = ConfigReader::new().tower(Tower::Vision);
    assert_refused(Gguf::new("llama", json!({})).read_with(vision), &["vision"]);
    Ok(())
}

/// Holds every row to a census of llama.cpp, whose last column says how each line was found.
#[test]
fn the_table_agrees_with_the_census() -> Result<()> {
    let census = std::fs::read_to_string(common::fixtures().join("gguf/architectures.tsv"))?;
    assert!(census.lines().count() > 180);
    for line in census.lines().skip(1) {
        let row: Vec<_> = line.split('\t').collect();
        let [
            name,
            kind,
            pairing,
            _,
            factors,
            sliding,
            sliding_rotation,
            unrotated,
            quirks,
            _,
        ] = row[..]
        else {
            panic!("{line}")
        };
        let mut keys = json!({"block_count": 32, "rope.freq_base": 16.0, "rope.freq_base_swa": 256.0,
            "attention.compress_rope_freq_base": 16.0, "attention.compress_ratios": 4,
            "rope.scaling.factor": 2.0, "rope.dimension_count": 8, "attention.sliding_window": 8,
            "full_attention_interval": 4});
        if sliding == "array required" {
            keys["attention.sliding_window_pattern"] = flags(&"1110".repeat(8));
        }
        if unrotated.contains("(required)") {
            keys["attention.rope_pattern"] = flags(&"1".repeat(32));
        }
        if matches!(kind, "MROPE" | "IMROPE") {
            keys["rope.dimension_sections"] = json!([2, 1, 1, 0]);
        }
        let config = Gguf::new(name, keys)
            .with_factors("rope_freqs", &[4.; 4])
            .read();
        if unrotated == "all" || name == "sensenova_u1" {
            let remedy = match name {
                "clip" => "config.json",
                "gptj" | "sensenova_u1" => "ConfigReader::pairing",
                _ => "has no RoPE",
            };
            assert_refused(config, &[name, remedy]);
            assert!(!RopeConfig::supports_gguf_architecture(name));
            continue;
        }
        let config = config?;
        assert!(RopeConfig::supports_gguf_architecture(name));
        let reminders = noted(&config, NoteKind::Reminder);
        assert!(
            reminders.iter().all(|key| *key == "general.architecture"),
            "{name}"
        );

        let period = sliding
            .split("period ")
            .nth(1)
            .map(|rest| usize::from(rest.as_bytes()[0] - b'0'));
        let period = period
            .or((sliding == "array required").then_some(4))
            .filter(|_| name != "exaone4");
        for layer in 0..32 {
            let place = layer + usize::from(!sliding.contains("global first"));
            let slides = period.is_some_and(|period| place % period != 0);
            let rotates = match unrotated {
                "(i+1)%4 == 0" => layer % 4 != 3,
                _ if unrotated.starts_with("recurrent_layers") => layer % 4 == 3,
                _ if unrotated.contains("global layers") && name != "exaone4" => slides,
                _ => !unrotated.ends_with("i%4 == 0") || layer % 4 != 0,
            };
            let part = of_layer(&config, layer);
            assert_eq!(part.is_some(), rotates, "{name}, layer {layer}");
            let Some(part) = part else { continue };
            assert_eq!(
                part.pairing()? == Pairing::HalfSplit,
                pairing.starts_with("half") || name == "dflash",
                "{name}"
            );

            let is_applied = !matches!(factors, "-" | "loaded but not applied");
            let is_left_out = slides && factors.contains("global layers only");
            let has_factors = is_applied && !is_left_out;
            let is_unscaled = (slides && sliding_rotation.ends_with("unscaled"))
                || quirks.ends_with(", unscaled");
            let first = if has_factors { 0.25 } else { 1.0 } * if is_unscaled { 1.0 } else { 0.5 };
            let ratio = match name {
                "cogvlm" => 0.1,
                "step35" if !slides => 0.25,
                _ if slides && sliding_rotation.starts_with("freq_base_swa") => 0.25,
                _ => 0.5,
            };
            assert_close(
                &part.frequencies(1)?.inv_freq()[..2],
                &[first, first * ratio],
                name,
            );
        }
    }
    Ok(())
}
