//! The classes of diffusers that mention RoPE and have no row.

/// Pairs of class names and the reason.
#[rustfmt::skip]
pub const REFUSED: &[(&str, &str)] = &[
    ("LTXVideoTransformer3DModel LTX2VideoTransformer3DModel LTX2TextConnectors SanaWMLTX2RefinerTransformer3DModel",
        "it rotates the whole projection, so its heads have different frequencies: give its angles to \
         Rotation::from_cos_sin, and rotate q and k as one wide head, before they are split"),
    ("MochiTransformer3DModel", "its frequencies are weights, and differ between heads: give its angles to \
         Rotation::from_cos_sin, and rotate q and k as one wide head"),
    ("LuminaNextDiT2DModel", "its pipeline scales the frequencies by the image's size and by the timestep: give \
         each step's to RotaryEmbedding::from_frequencies"),
    ("AllegroTransformer3DModel Kandinsky6SRTransformer3DModel PAN2Transformer3DModel",
        "its config scales each position axis by a factor of its own: give the scaled frequencies to \
         RotaryEmbedding::from_frequencies"),
    ("Kandinsky6Transformer3DModel", "it has different rotations for video, audio and text, and scales each position \
         axis: give the frequencies of each to RotaryEmbedding::from_frequencies"),
    ("ErnieImageTransformer2DModel", "it gives the two channels of a pair different angles, which is no rotation"),
    ("SanaWMTransformer3DModel", "it also transforms q, k and v by camera matrices, which is no rotation"),
    ("ZImageControlNetModel", "it takes its rotation from the transformer that it controls: read that model's config"),
    ("FluxMultiControlNetModel HunyuanDiT2DMultiControlNetModel QwenImageMultiControlNetModel",
        "it only holds several ControlNets: read the config of one of them"),
    ("AutoencoderKLMiniMaxH3 AutoencoderKLMiniMaxH3Image AutoencoderKLPImageOSS AutoencoderSAME \
      LTX2VideoDiffusionDecoderModel",
        "it is an autoencoder with a rotation of its own: give its frequencies to RotaryEmbedding::from_frequencies"),
];
