//! Any bytes give an error or a usable rotation. `tests/fixtures/gguf` is a good first corpus.
#![no_main]

use std::io::Cursor;

use candle_rope::RopeConfig;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let config = RopeConfig::from_gguf(Cursor::new(bytes));
    for part in config.iter().flat_map(RopeConfig::split) {
        let frequencies = part.frequencies(1 << 20).unwrap();
        assert!(frequencies.inv_freq().iter().all(|x| x.is_finite()));
        assert!(part.rotary_channels().unwrap().end <= part.head_dim().unwrap());
        assert!(part.softmax_scale_factor().unwrap().is_finite());
    }
});
