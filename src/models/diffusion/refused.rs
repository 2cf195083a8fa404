//! The classes of diffusers that have no row.

/// Pairs of classes that mention RoPE, and the reason.
#[rustfmt::skip]
pub const REFUSED: &[(&str, &str)] = &[
    ("LTXVideoTransformer3DModel", "it rotates the whole projection, so its heads have different frequencies: give its \
         angles to Rotation::from_cos_sin, and rotate q and k as one wide head of interleaved pairs"),
    ("LTX2VideoTransformer3DModel LTX2TextConnectors SanaWMLTX2RefinerTransformer3DModel",
        "its heads have different frequencies: give its angles to Rotation::from_cos_sin. If its rope_type is \
         interleaved, rotate q and k as one wide head. If it is split, make each head a row of the batch, with \
         half-split pairs"),
    ("MochiTransformer3DModel", "its frequencies are weights, and differ between heads: give its angles to \
         Rotation::from_cos_sin, and rotate q and k as one wide head of interleaved pairs"),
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

/// The denoisers that do not rotate q and k.
pub const WITHOUT_ROPE: &str = "\
    AudioLDM2UNet2DConditionModel AuraFlowTransformer2DModel CogView3PlusTransformer2DModel \
    ControlNetModel ControlNetUnionModel ControlNetXSAdapter DiTTransformer2DModel \
    DreamLiteTransformer2DModel DreamLiteUNetModel I2VGenXLUNet Kandinsky3UNet \
    LatteTransformer3DModel MiniMaxMusic3RVQDepthDecoder MotionAdapter MultiControlNetModel \
    MultiControlNetUnionModel PixArtTransformer2DModel PriorTransformer RFD4ProteinaTransformer \
    SD3ControlNetModel SD3MultiControlNetModel SD3Transformer2DModel SanaControlNetModel \
    SanaTransformer2DModel SparseControlNetModel StableCascadeUNet T5FilmDecoder \
    TransformerTemporalModel UNet1DModel UNet2DConditionModel UNet2DModel UNet3DConditionModel \
    UNetControlNetXSModel UNetMotionModel UNetSpatioTemporalConditionModel UVit2DModel";
