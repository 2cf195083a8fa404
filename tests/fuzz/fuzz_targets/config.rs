//! Any bytes give an error, or rotations that are finite and that the op accepts.
#![no_main]

use candle_core::Device;
use candle_rope::{ConfigReader, RopeConfig, RotaryEmbedding, Tower};

libfuzzer_sys::fuzz_target!(|json: &[u8]| {
    for tower in [Tower::Text, Tower::Vision] {
        let Ok(config) = ConfigReader::new().tower(tower).read(json) else {
            continue;
        };
        config.split().iter().take(4).for_each(check);
    }
});

fn check(config: &RopeConfig) {
    for seq_len in [1, 5000, usize::MAX] {
        let frequencies = config.frequencies(seq_len).unwrap();
        assert!(frequencies.inv_freq().iter().all(|value| value.is_finite()));
        assert!((frequencies.attention_factor() as f32).is_normal());
    }
    // A short cache keeps each run quick.
    if let Ok(short) = config.clone().with_max_position_embeddings(2) {
        RotaryEmbedding::new(&short, &Device::Cpu).unwrap();
    }
}
