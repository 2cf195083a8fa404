//! Models that are known, but whose positions are not a rotation of q and k.

#[rustfmt::skip]
pub const REFUSED: &[(&str, &str)] = &[
    ("hunyuan_vl hunyuan_vl_text", "it gives the two channels of a pair different position axes, which is no rotation"),
    ("vjepa2", "it gives the two channels of a pair different frequencies, which is no rotation"),
    ("Transformer2DModel", "in diffusers it does not rotate, and in ACE-Step it gives the two channels of a pair different \
        angles, which is no rotation"),
    ("esmfold2", "it rotates by the coordinates of atoms; for its language model, pass its esmc_config"),
    ("neucodec xcodec2", "it rotates by the index of the head, not by the position of the token"),
    ("qwen2_5_omni_dit", "it rotates only the first head"),
    ("seamless_m4t wav2vec2-bert wav2vec2-conformer", "it rotates the hidden states before they are projected to q and k"),
    ("glm5_next_text jamba kimi_linear nemotron_h zamba", "its attention does not rotate q and k"),
    ("blt lasr_ctc liquid_codec nemo_speechlm nemotron3_5_transcribe_audio nemotron3_diarization pi0 pi05 sam3_video",
        "it has no text tower, but parts with configs of their own; pass one of those"),
];
