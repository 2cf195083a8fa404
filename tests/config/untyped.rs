//! A file without a `model_type` is a Llama only if it names Llama's class, or no model at all.

use candle_rope::{ConfigReader, NoteKind, Pairing, RopeConfig};
use serde_json::{Value, json};

use crate::{assert_refused, noted, read};

fn sized(mut keys: Value) -> Value {
    (keys["hidden_size"], keys["num_attention_heads"]) = (json!(128), json!(2));
    keys
}

#[test]
fn files_that_fit_a_llama_are_read_as_one() {
    let files = [
        json!({"head_dim": 64}),
        json!({"head_dim": 64, "_comment": 1, "max_position_embeddings": 8, "num_hidden_layers": 2}),
        sized(
            json!({"architectures": ["LlamaForCausalLM"], "vocab_size": 9, "attention_bias": true}),
        ),
        json!({"head_dim": 64, "architectures": ["Qwen2ForCausalLM"]}),
        json!({"head_dim": 64, "architectures": ["FalconForCausalLM"]}),
        json!({"n_embd": 128, "n_head": 2, "rotary_emb_base": 1e4, "architectures": ["LlamaModel"]}),
        sized(
            json!({"kv_channels": 64, "rope_interleaved": false, "use_rope": true, "alibi": false}),
        ),
        sized(json!({"d_model": 128, "n_layers": 32})),
    ];
    let llama = read(&json!({"model_type": "llama", "head_dim": 64}));
    for file in files {
        let config = read(&file);
        assert_eq!(
            config.frequencies(1).unwrap(),
            llama.frequencies(1).unwrap()
        );
        assert_eq!(config.pairing().unwrap(), Pairing::HalfSplit);
        assert_eq!(noted(&config, NoteKind::NoEffect), [""; 0], "{file}");
    }
    let no_sizes = read(&json!({"rope_theta": 5e5}));
    assert_eq!(no_sizes.head_dim().unwrap(), 128);
}

#[test]
fn whatever_says_otherwise_is_refused_and_named() {
    let cases = [
        (
            sized(json!({"rope_theta": 1e4, "vocab_size": 9})),
            "vocab_size = 9",
        ),
        (
            sized(json!({"rope_theta": 1e4, "architectures": ["MyModel"]})),
            "architectures",
        ),
        (
            json!({"text_config": sized(json!({"rope_theta": 1e4, "use_bias": false}))}),
            "text_config.use_bias",
        ),
        (
            sized(json!({"_class_name": "MyDiT"})),
            "_class_name \"MyDiT\"",
        ),
        (
            json!({"_class_name": "MyDiT", "model_type": "t2v"}),
            "_class_name \"MyDiT\"",
        ),
        (
            sized(json!({"attention_head_dim": 128})),
            "attention_head_dim = 128",
        ),
        (
            sized(json!({"qk_rope_head_dim": 32})),
            "qk_rope_head_dim = 32",
        ),
        (sized(json!({"ropeTheta": 500})), "ropeTheta = 500"),
        (sized(json!({"rope_base": 500})), "rope_base = 500"),
        (
            sized(json!({"rope_interleaved": true})),
            "rope_interleaved = true",
        ),
        (sized(json!({"alibi": true})), "alibi = true"),
        (
            sized(json!({"position_embedding_type": "absolute"})),
            "position_embedding_type",
        ),
        (sized(json!({"a": [{"b": {"rope_theta": 5}}]})), "a = ["),
        (
            json!({"dim": 64, "n_heads": 2, "use_hf_rope": true}),
            "use_hf_rope = true",
        ),
        (
            json!({"hidden_size": 2048}),
            "num_attention_heads is missing",
        ),
        (json!({"num_attention_heads": 24}), "hidden_size is missing"),
        (
            json!({"hidden_size": 64, "architectures": ["MistralModel"]}),
            "heads is missing",
        ),
        (
            json!({"d_model": 4096, "rope_theta": 5}),
            "hidden_size is missing",
        ),
        (json!({"rope_theta": 5, "width": 512}), "width = 512"),
        (json!({"model": {"hidden_size": 8}}), "model.hidden_size"),
        (
            sized(json!({"architectures": ["MyModel"]})),
            "architectures",
        ),
        (
            sized(json!({"auto_map": {"AutoConfig": "my.Config"}})),
            "auto_map",
        ),
        (sized(json!({"type_vocab_size": 2})), "type_vocab_size = 2"),
        (
            sized(json!({"word_embed_proj_dim": 512})),
            "word_embed_proj_dim",
        ),
        (sized(json!({"hidden_act": "gelu"})), "hidden_act"),
        (
            sized(json!({"patch_size": 16, "rope_theta": 100})),
            "patch_size",
        ),
        (
            sized(json!({"logit_scale": 0.06, "rope_theta": 1e4})),
            "logit_scale",
        ),
        (
            sized(json!({"full_attn_idxs": [2], "rope_theta": 1e4})),
            "full_attn_idxs",
        ),
        (
            json!({"dim": 768, "n_heads": 12, "qa_dropout": 0.1}),
            "qa_dropout",
        ),
        (
            json!({"dim": 64, "n_heads": 2, "architectures": ["MyModel"]}),
            "architectures",
        ),
        (json!({"rope_ntk_alpha": 1, "patch_size": 16}), "patch_size"),
        (
            sized(json!({"patch_size": 16, "rope_parameters": {"rope_type": "axial"}})),
            "patch_size",
        ),
        (
            sized(
                json!({"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "rope_theta": 1e4}),
            ),
            "sliding_window",
        ),
        (json!({"n_embd": 768, "n_head": 12}), "n_embd = 768"),
        (
            json!({"n_embd": 4096, "n_head": 16, "rotary_dim": 64}),
            "GPT-J",
        ),
    ];
    for (file, cause) in cases {
        assert_refused(RopeConfig::from_value(&file), &[cause]);
    }
}

#[test]
fn a_stated_head_size_stands_for_size_keys_that_are_not_known() {
    let file = json!({"d_model": 512, "num_heads": 8, "rope_theta": 500});
    let config = ConfigReader::new().head_dim(64).read_value(&file).unwrap();
    assert_eq!(
        (config.head_dim().unwrap(), config.theta().unwrap()),
        (64, 500.0)
    );
}

#[test]
fn a_class_that_is_named_after_a_known_type_follows_it() {
    let cases = [
        ("CohereForCausalLM", "cohere"),
        ("GPTNeoXModel", "gpt_neox"),
        ("Gemma3ForCausalLM", "gemma3_text"),
        ("QWenLMHeadModel", "qwen"),
    ];
    for (class, model_type) in cases {
        let config = read(&sized(json!({"architectures": [class]})));
        assert_eq!(
            config,
            read(&sized(json!({"model_type": model_type}))),
            "{class}"
        );
        assert_eq!(noted(&config, NoteKind::Reminder), ["model_type"]);
    }
    let composite =
        json!({"architectures": ["Qwen3VLForConditionalGeneration"], "text_config": {}});
    assert_eq!(read(&composite).model_type(), Some("qwen3_vl_text"));
    let jamba = sized(json!({"architectures": ["JambaForCausalLM"]}));
    assert_refused(RopeConfig::from_value(&jamba), &["does not rotate"]);
}
