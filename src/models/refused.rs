//! Models that are known, but whose positions are not a rotation of q and k.

pub const DOES_NOT_ROTATE: &str = "its attention does not rotate q and k";
pub const HAS_PARTS: &str =
    "it has no text tower, but parts with configs of their own; pass one of those";

/// Widely used types whose positions are learned, relative or absent.
pub const WITHOUT_ROPE: &str = "albert bart beit bert big_bird biogpt blip bloom camembert clip clip_text_model \
    clip_vision_model convnext deberta deberta-v2 deit detr dinov2 distilbert electra falcon_mamba gpt2 gpt_bigcode \
    gpt_neo hubert jais longformer longt5 m2m_100 mamba mamba2 marian mbart mpnet mpt mt5 openai-gpt opt pegasus resnet \
    roberta rwkv rwkv5 rwkv6 rwkv7 segformer siglip siglip2 siglip2_vision_model siglip_text_model siglip_vision_model \
    speecht5 swin t5 umt5 vit wav2vec2 wavlm whisper xglm xlm-roberta xlnet xlstm";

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
    ("glm5_next_text jamba kimi_linear nemotron_h zamba", DOES_NOT_ROTATE),
    ("blt lasr_ctc liquid_codec nemo_speechlm nemotron3_5_transcribe_audio nemotron3_diarization pi0 pi05 sam3_video",
        HAS_PARTS),
];
