//! Files as they are: huge, split, quantized in any way, or damaged.

use std::io::{self, Cursor, Read, Seek, SeekFrom, Write};

use anyhow::Result;
use candle_rope::{ConfigReader, RopeConfig};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::writer::{F32, Gguf};
use crate::{assert_refused, common};

const MXFP4: u32 = 39;

fn llama3() -> Gguf {
    Gguf::new("llama", json!({"rope.freq_base": 16.0}))
        .with("tokenizer.ggml.tokens", json!(["a", "bc", ""]))
        .with_factors("rope_freqs", &[1., 1., 2., 8.])
}

const LLAMA3: [f64; 4] = [1., 0.5, 0.125, 0.015625];

fn read(bytes: &[u8]) -> candle_rope::Result<RopeConfig> {
    RopeConfig::from_gguf(Cursor::new(bytes))
}

/// A header that claims a length, followed by zeros that are never stored.
struct Endless {
    start: Cursor<Vec<u8>>,
    len: u64,
    bytes_read: usize,
}

impl Endless {
    fn new(start: Vec<u8>, len: u64) -> Self {
        let (start, bytes_read) = (Cursor::new(start), 0);
        Self {
            start,
            len,
            bytes_read,
        }
    }
}

impl Read for Endless {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let end = self.start.position() + buffer.len() as u64;
        buffer.fill(0);
        self.start.read(buffer).map(drop)?;
        self.start.set_position(end);
        self.bytes_read += buffer.len();
        Ok(buffer.len())
    }
}

impl Seek for Endless {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.start.seek(if to == SeekFrom::End(0) {
            SeekFrom::Start(self.len)
        } else {
            to
        })
    }
}

#[test]
fn only_the_header_of_a_huge_file_is_read_whatever_its_weights_are() -> Result<()> {
    let mut gguf = llama3();
    gguf.tensors.push((
        "blk.0.ffn_up_exps.weight".into(),
        1 << 36,
        MXFP4,
        Vec::new(),
    ));
    let mut file = Endless::new(gguf.bytes(), 40 << 30);
    #[cfg(feature = "candle")]
    assert!(
        candle_core::quantized::gguf_file::Content::read(&mut Cursor::new(gguf.bytes())).is_err()
    );
    assert_eq!(
        RopeConfig::from_gguf(&mut file)?.frequencies(1)?.inv_freq(),
        LLAMA3
    );
    assert!(file.bytes_read <= 1 << 17, "{}", file.bytes_read);
    Ok(())
}

#[test]
fn factors_may_be_16_bit_floats_after_any_alignment() -> Result<()> {
    for (dtype, two) in [
        (1, half::f16::from_f32(2.).to_le_bytes()),
        (30, half::bf16::from_f32(2.).to_le_bytes()),
    ] {
        let mut gguf = Gguf::new("llama", json!({})).with("general.alignment", json!(4096));
        gguf.tensors
            .push(("rope_freqs.weight".into(), 4, dtype, Vec::new()));
        let mut bytes = gguf.bytes();
        bytes.resize(4096, 0);
        bytes.extend(two.repeat(4));
        assert_eq!(read(&bytes)?.frequencies(1)?.inv_freq()[0], 0.5);
    }
    Ok(())
}

#[test]
fn version_1_has_short_lengths() -> Result<()> {
    let mut bytes = b"GGUF".to_vec();
    let words = |words: &[u32]| {
        words
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect::<Vec<_>>()
    };
    bytes.extend(words(&[1, 0, 3, 20]));
    bytes.extend([b"general.architecture", &words(&[8, 5])[..], b"llama"].concat());
    for key in ["llama.block_count", "llama.attention.key_length"] {
        bytes.write_all(
            &[
                &words(&[key.len() as u32]),
                key.as_bytes(),
                &words(&[4, 64]),
            ]
            .concat(),
        )?;
    }
    assert_eq!(read(&bytes)?.head_dim()?, 64);
    Ok(())
}

#[test]
fn a_split_model_is_never_read_without_its_factors() -> Result<()> {
    let read = |parts: &[&Gguf]| {
        ConfigReader::new().read_gguf_parts(parts.iter().map(|part| Cursor::new(part.bytes())))
    };
    let first = Gguf::new("llama", json!({"rope.freq_base": 16.0})).part(1, 3);
    let second = Gguf::default()
        .with_factors("rope_freqs", &[1., 1., 2., 8.])
        .part(2, 3);
    let (third, empty_second) = (Gguf::default().part(3, 3), Gguf::default().part(2, 3));
    assert_eq!(read(&[&second, &first])?.frequencies(1)?.inv_freq(), LLAMA3);
    assert_eq!(
        read(&[&llama3().part(1, 3)])?.frequencies(1)?.inv_freq(),
        LLAMA3
    );
    assert_eq!(
        read(&[&first, &empty_second, &third])?
            .frequencies(1)?
            .inv_freq()[3],
        0.125
    );
    // Qwen2 has no factor tensors, so its first part is enough.
    read(&[&Gguf::new("qwen2", json!({})).part(1, 3)])?;

    assert_refused(first.read(), &["-00002-of-00003.gguf", "read_gguf_parts"]);
    assert_refused(read(&[&first, &empty_second]), &["-00003-of-00003.gguf"]);
    assert_refused(second.read(), &["-00001-of-00003.gguf"]);
    assert_refused(read(&[&first, &first]), &["stray part 1 of 3"]);
    assert_refused(
        read(&[&first, &third.clone().part(2, 2)]),
        &["stray part 2 of 2"],
    );
    assert_refused(third.part(4, 3).read(), &["split.no", "got 3"]);
    assert_refused(read(&[]), &["got none"]);
    Ok(())
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let mut gguf = llama3();
    gguf.tensors
        .push(("output.weight".into(), 8, F32, vec![0; 32]));
    let bytes = gguf.bytes();
    for len in 0..bytes.len() {
        assert_refused(read(&bytes[..len]), &["truncated", &format!("got {len}")]);
    }
}

#[test]
#[rustfmt::skip]
fn absurd_headers_are_refused_at_once() {
    let bytes = llama3().bytes();
    let patched = |at: usize, patch: &[u8]| {
        let mut bytes = bytes.clone();
        bytes[at..at + patch.len()].copy_from_slice(patch);
        RopeConfig::from_gguf(Endless::new(bytes, 1 << 62))
    };
    let after = |name: &str| bytes.windows(name.len()).position(|w| w == name.as_bytes()).unwrap() + name.len();
    let (huge, tokens, tensor) = ((1u64 << 40).to_le_bytes(), after("ggml.tokens"), after("freqs.weight"));
    assert_refused(patched(0, b"{\"a\""), &["must start with \"GGUF\""]);
    assert_refused(patched(4, &[9]), &["version", "got 9"]);
    assert_refused(patched(4, &[0, 0, 0, 3]), &["big-endian"]);
    assert_refused(patched(8, &huge), &["number of tensors", "1048576"]);
    assert_refused(patched(16, &huge), &["number of keys", "65536"]);
    assert_refused(patched(24, &huge), &["length of a key", "65535"]);
    assert_refused(patched(tokens, &[13]), &["tokenizer.ggml.tokens", "got 13"]);
    assert_refused(patched(tokens + 8, &huge), &["tokenizer.ggml.tokens", "268435456"]);
    assert_refused(patched(tokens + 16, &[255; 8]), &["tokenizer.ggml.tokens", "truncated"]);
    assert_refused(patched(tensor, &[99]), &["dimensions", "got 99"]);
    assert_refused(patched(tensor + 4, &huge), &["rope_freqs.weight", "8192"]);
    assert_refused(patched(tensor + 12, &[8]), &["rope_freqs.weight", "GGML type 8"]);
    assert_refused(patched(tensor + 16, &[255; 8]), &["truncated"]);

    let with = |key, value| llama3().with(key, value).read();
    assert_refused(with("general.alignment", json!(0)), &["general.alignment", "got 0"]);
    assert_refused(with("deep", json!([[[[[[[[[1]]]]]]]]])), &["nested 8 deep"]);
    assert_refused(with("llama.rope.many", json!(vec![0; 1 << 18])), &["1048576", "llama.rope.many"]);
    assert_refused(llama3().with_factors("rope_freqs", &[1.; 4]).read(), &["rope_freqs.weight", "two"]);
    assert_refused(RopeConfig::from_json(&bytes), &["RopeConfig::from_gguf"]);
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_file_gives_an_error_or_usable_frequencies(
        file in prop::sample::select(&["gemma4", "phi3", "qwen35", "deepseek2_lite"][..]),
        edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = std::fs::read(common::fixtures().join(format!("gguf/{file}.gguf")))?;
        for (place, byte) in edits {
            *place.get_mut(&mut bytes) = byte;
        }
        for part in read(&bytes).iter().flat_map(RopeConfig::split) {
            prop_assert!(part.frequencies(1)?.inv_freq().iter().all(|x| x.is_finite()));
        }
    }
}
