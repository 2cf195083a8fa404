//! A tiny LongRoPE model behind a paged server, whose requests must not notice each other.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::D;
use candle_rope::{Destination, FrequencyKey, HeadLayout, LayerEmbeddings, Operand, Positions};

use super::*;

const LAYERS: usize = 2;
const HEADS: usize = 2;
const WIDTH: usize = HEADS * HEAD_DIM;
const VOCABULARY: usize = 50;
const BLOCK: usize = 4;
const CHUNK: usize = 6;

struct Model {
    ropes: LayerEmbeddings,
    embeddings: Tensor,
    /// For each layer, those of q, k and v.
    projections: Vec<[Tensor; 3]>,
}

impl Model {
    fn new() -> Result<Self> {
        let config = RopeConfig::from_json(
            r#"{"model_type": "phi3", "hidden_size": 32, "num_attention_heads": 2,
                "num_hidden_layers": 2, "max_position_embeddings": 64,
                "original_max_position_embeddings": 16, "rope_scaling": {"type": "longrope",
                "short_factor": [1, 1, 1, 1, 1, 1, 1, 2], "long_factor": [2, 3, 4, 5, 6, 7, 8, 9]}}"#,
        )?;
        let weight = |seed| (noise(&[WIDTH, WIDTH], seed, CPU).unwrap() / 4.).unwrap();
        Ok(Self {
            ropes: LayerEmbeddings::new(&config, CPU)?.with_layout(HeadLayout::TokensFirst),
            embeddings: noise(&[VOCABULARY, WIDTH], 9, CPU)?,
            projections: (0..LAYERS)
                .map(|layer| [0, 1, 2].map(|i| weight(3 * layer + i)))
                .collect(),
        })
    }

    /// The logits of `tokens`. In each layer, `attention` gets q, k and v as `[tokens, heads, dim]`.
    fn forward(
        &self,
        tokens: &[u32],
        mut attention: impl FnMut(usize, [Tensor; 3]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut x = self
            .embeddings
            .index_select(&Tensor::new(tokens, CPU)?, 0)?;
        for (layer, weights) in self.projections.iter().enumerate() {
            let project = |i: usize| x.matmul(&weights[i])?.reshape(((), HEADS, HEAD_DIM));
            x = (attention(layer, [project(0)?, project(1)?, project(2)?])? + &x)?;
        }
        x.matmul(&self.embeddings.t()?)
    }

    /// The whole sequence in one pass, with no cache and no stated length.
    fn alone(&self, tokens: &[u32]) -> Result<Tensor> {
        let rotations = self.ropes.at(0..tokens.len())?;
        self.forward(tokens, |layer, [q, k, v]| {
            let (q, k) = rotations[layer].apply(&q, &k)?;
            attend(&q, &k, &v)
        })
    }
}

/// Causal attention of the last tokens of a sequence.
fn attend(q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
    let (new, all) = (q.dim(0)?, k.dim(0)?);
    let hidden = |i: usize| {
        if i % all > all - new + i / all {
            f32::MIN
        } else {
            0.
        }
    };
    let mask = Tensor::from_iter((0..new * all).map(hidden), CPU)?.reshape((new, all))?;
    let [q, k, v] = [q, k, v].map(|x| x.transpose(0, 1).unwrap().contiguous().unwrap());
    let scores = (q.matmul(&k.t()?)? / 4.)?.broadcast_add(&mask)?;
    let mixed = candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&v)?;
    mixed.transpose(0, 1)?.flatten_from(1)
}

struct Request {
    tokens: Vec<u32>,
    prompt_len: usize,
    /// One for each token that is cached, or is being computed.
    slots: Vec<u32>,
    logits: Vec<Tensor>,
}

struct Server<'a> {
    model: &'a Model,
    /// For each layer, the keys and the values.
    caches: Vec<[Tensor; 2]>,
    blocks_taken: usize,
    prefixes: HashMap<(FrequencyKey, Vec<u32>), Vec<u32>>,
    key: &'a dyn Fn(usize) -> FrequencyKey,
    requests: Vec<Request>,
}

impl Server<'_> {
    fn admit(&mut self, tokens: &[u32], prompt_len: usize) {
        let key = (self.key)(tokens.len());
        let cached = |len| self.prefixes.get(&(key, tokens[..len].to_vec()));
        self.requests.push(Request {
            tokens: tokens.to_vec(),
            prompt_len,
            slots: (1..prompt_len)
                .rev()
                .find_map(cached)
                .cloned()
                .unwrap_or_default(),
            logits: Vec::new(),
        });
    }

    /// Gives each request the slots of a chunk of its prompt, or of one more token.
    fn schedule(&mut self) -> Vec<Range<usize>> {
        let spans = self.requests.iter_mut().map(|request| {
            let start = request.slots.len();
            let end = (start + CHUNK).min(request.prompt_len).max(start + 1);
            for position in start..end.min(request.tokens.len()) {
                let slot = match position % BLOCK {
                    0 => (BLOCK * self.blocks_taken) as u32,
                    _ => request.slots[position - 1] + 1,
                };
                self.blocks_taken += usize::from(position % BLOCK == 0);
                request.slots.push(slot);
            }
            start..request.slots.len()
        });
        spans.collect()
    }

    fn step(&mut self) -> Result<()> {
        let spans = self.schedule();
        let (mut tokens, mut ids, mut slots, mut lengths) = (vec![], vec![], vec![], vec![]);
        for (request, span) in self.requests.iter().zip(&spans) {
            tokens.extend(&request.tokens[span.clone()]);
            slots.extend(&request.slots[span.clone()]);
            ids.extend(span.clone().map(|id| id as u32));
            lengths.push((span.len(), request.tokens.len()));
        }
        let (ids, slots) = (Tensor::new(ids, CPU)?, Tensor::new::<Vec<u32>>(slots, CPU)?);
        let rotations = (self.model.ropes).at(Positions::from(&ids).with_seq_lens(&lengths))?;
        let logits = self.model.forward(&tokens, |layer, [q, k, v]| {
            let [keys, values] = &self.caches[layer];
            let [q, _, _] = rotations[layer].run([
                Operand::rotated(&q),
                Operand::rotated(&k).to(Destination::paged(keys, &slots)),
                Operand::copied(&v).to(Destination::paged(values, &slots)),
            ])?;
            let (mut outputs, mut first) = (Vec::new(), 0);
            for (request, span) in self.requests.iter().zip(&spans).filter(|x| !x.1.is_empty()) {
                let slots = Tensor::new(&request.slots[..], CPU)?;
                let own = |cache: &Tensor| cache.flatten_to(1)?.index_select(&slots, 0);
                let q = q.narrow(0, first, span.len())?;
                outputs.push(attend(&q, &own(keys)?, &own(values)?)?);
                first += span.len();
            }
            Tensor::cat(&outputs, 0)
        })?;

        let mut rows = 0..;
        for (request, span) in self.requests.iter_mut().zip(spans) {
            for (end, row) in (span.start + 1..=span.end).zip(&mut rows) {
                request.logits.push(logits.get(row)?);
                if end % BLOCK == 0 {
                    let prefix = (
                        (self.key)(request.tokens.len()),
                        request.tokens[..end].to_vec(),
                    );
                    self.prefixes.insert(prefix, request.slots[..end].to_vec());
                }
            }
        }
        Ok(())
    }
}

/// For each request, the tokens that came from the prefix cache, and the error of the others' logits.
fn serve(model: &Model, key: &dyn Fn(usize) -> FrequencyKey) -> Result<Vec<(usize, f64)>> {
    let cache = || Tensor::zeros((32, BLOCK, HEADS, HEAD_DIM), DType::F32, CPU).unwrap();
    let mut server = Server {
        model,
        caches: (0..LAYERS).map(|_| [cache(), cache()]).collect(),
        blocks_taken: 0,
        prefixes: HashMap::new(),
        key,
        requests: Vec::new(),
    };
    // All start with the same 9 tokens. The model was trained to 16, which the third passes only
    // while it decodes.
    for (own, (prompt_len, len)) in [(20, 26), (10, 15), (11, 22), (12, 16)]
        .into_iter()
        .enumerate()
    {
        let token = |i: usize| ((7 * i + if i < 9 { 0 } else { own }) % VOCABULARY) as u32;
        server.admit(&Vec::from_iter((0..len).map(token)), prompt_len);
        server.step()?;
        server.step()?;
    }
    while server
        .requests
        .iter()
        .any(|x| x.slots.len() < x.tokens.len())
    {
        server.step()?;
    }
    let outcomes = server.requests.iter().map(|request| {
        let (got, computed) = (Tensor::stack(&request.logits, 0)?, request.logits.len());
        let reused = request.tokens.len() - computed;
        let wanted = model.alone(&request.tokens)?.narrow(0, reused, computed)?;
        Ok((reused, distance(&got, &wanted)))
    });
    outcomes.collect()
}

#[test]
fn each_request_gets_the_logits_that_it_gets_alone() -> Result<()> {
    let model = Model::new()?;
    let outcomes = serve(&model, &|len| model.ropes.frequency_key(len))?;
    assert_eq!(Vec::from_iter(outcomes.iter().map(|x| x.0)), [0, 0, 8, 8]);
    assert!(outcomes.iter().all(|x| x.1 < 1e-4), "{outcomes:?}");

    // Without the key, the short second request takes the long first one's prefix.
    let outcomes = serve(&model, &|_| model.ropes.frequency_key(1))?;
    assert!(outcomes[1].0 == 8 && outcomes[1].1 > 0.1, "{outcomes:?}");
    Ok(())
}
